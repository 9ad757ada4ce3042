"""Makes handles, and sends their files again when the cluster has lost their embeddings."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client.errors import MediaNotFoundError, typed_errors
from triptych.services.client.requests import (
    Content,
    EncodeOptions,
    Handle,
    checked,
    image,
    to_part,
)


def encode_request(
    files: Sequence[Content], embeddings: bool, options: EncodeOptions
) -> api.EncodeRequest:
    parts = [image(file) if isinstance(file, str) else to_part(file) for file in files]
    given = checked(options, EncodeOptions)
    return api.EncodeRequest(content=parts, return_embeddings=embeddings, **given)


def read_handles(request: api.EncodeRequest, response: api.EncodeResponse) -> list[Handle]:
    return [
        Handle(
            encoded.handle,
            encoded.info,
            [
                np.frombuffer(tensor.data, "<f4").reshape(tensor.shape)
                for tensor in encoded.embeddings
            ],
            file,
        )
        for file, encoded in zip(request.content, response.media, strict=True)
    ]


class HandleFallback:
    """Takes out of a request the files that have handles, and puts them back as they are missed."""

    def __init__(self, request: api.GenerateRequest) -> None:
        self.request, self.begun = request, False
        self._parts = [p for m in request.messages for p in m.content if not p.HasField("text")]
        self._held: dict[int, api.Part] = {}
        for place, part in enumerate(self._parts):
            if part.handle and (kind := part.WhichOneof("kind")):
                self._held[place] = api.Part()
                self._held[place].CopyFrom(part)
                part.ClearField(kind)

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """Ends without an error if the request is worth sending again."""
        try:
            with typed_errors():
                yield
        except MediaNotFoundError as error:
            if self.begun or not error.missing or not self._held.keys() >= set(error.missing):
                raise
            for place in error.missing:
                self._parts[place].CopyFrom(self._held.pop(place))
