"""Makes handles, and sends their files again when the cluster has lost their embeddings."""

from collections.abc import Sequence

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.client.optional import unpack_array
from triptych.services.client.requests import Handle


def read_handles(request: api.EncodeRequest, response: api.EncodeResponse) -> list[Handle]:
    handles = []
    for file, encoded in zip(request.content, response.media, strict=True):
        embeddings = [unpack_array(tensor.data, tensor.shape) for tensor in encoded.embeddings]
        handles.append(Handle(encoded.handle, encoded.info, embeddings, file))
    return handles


class HandleFallback:
    """Takes out of a request the files that have handles, and puts them back as they are missed."""

    def __init__(self, request: api.GenerateRequest) -> None:
        self._parts = [p for m in request.messages for p in m.content if not p.HasField("text")]
        self._parts += request.prompt_files
        self._held: dict[int, api.Part] = {}
        for index, part in enumerate(self._parts):
            if part.handle and (kind := part.WhichOneof("kind")):
                self._held[index] = api.Part()
                self._held[index].CopyFrom(part)
                part.ClearField(kind)

    def restore_files(self, missing: Sequence[int]) -> bool:
        """Puts these files back in the request, if it has them all. Returns whether it has."""
        if not missing or not self._held.keys() >= set(missing):
            return False
        for index in missing:
            self._parts[index].CopyFrom(self._held.pop(index))
        return True
