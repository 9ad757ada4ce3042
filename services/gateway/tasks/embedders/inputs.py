"""Checks the inputs of an embedding request and loads their files, into a type to be trusted."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.execution.family import DecoderFamily, ModelFamily
from triptych.services.gateway.media.options import read_options, read_page_options
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.media_loader import LoadedMedia, MediaLoader
from triptych.services.gateway.request import validation
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.validation import ChatMessage, Conversation
from triptych.services.gateway.tasks.handler import TaskHandler

QUICKLY_READ_INPUTS = 32  # More inputs than this are checked on a thread.


@dataclass(frozen=True)
class EmbedInput:
    """What one embedding is made of: an input of the request, or one page of it."""

    index: int  # The input's place in the request.
    field: str  # Its path there, for error messages.
    # A text or a list of parts is one user's message. It has a MediaPart for each of `pages`.
    conversation: Conversation
    is_chat: bool = False  # Whether the client wrote the messages itself.
    token_ids: Sequence[int] = ()  # In place of the conversation. They are not checked yet.
    pages: Sequence[LoadedMedia] = ()
    page: int = 0  # See Embedding.page.

    @property
    def text(self) -> str:
        """Its texts, a line each, for a model that has no chat template."""
        parts = (part for message in self.conversation.messages for part in message.parts)
        return "\n".join(part for part in parts if isinstance(part, str) and part)


class InputReader(TaskHandler[ModelFamily]):
    """Turns a request's Prompt messages into EmbedInputs."""

    def open(self) -> None:
        processor = self.family.processor
        self._media = None
        if processor:
            is_stored = isinstance(self.family, DecoderFamily)
            self._media = MediaLoader(processor, self.settings, self.pipeline, is_stored)

    async def close(self) -> None:
        if self._media:
            await self._media.close()

    async def read(
        self,
        path: str,
        prompts: Sequence[api.Prompt],
        options: api.MediaOptions,
        ctx: RequestContext,
        check_input: Callable[[EmbedInput], None] = lambda _: None,
    ) -> list[EmbedInput]:
        """Returns the inputs in order. One that has a single file is repeated for each page.

        `path` is the request's name for the list. `check_input` sees each input before any file is
        read. Raises RequestError.
        """
        by_field = {}
        for index, prompt in enumerate(prompts):
            field = f"{path}[{index}]"
            if prompt.messages:
                field = "messages" if len(prompts) == 1 else f"messages[{index}]"
            by_field[field] = prompt
        return await self.read_fields(by_field, options, ctx, check_input)

    async def read_fields(
        self,
        prompts: Mapping[str, api.Prompt],
        options: api.MediaOptions,
        ctx: RequestContext,
        check_input: Callable[[EmbedInput], None],
        allows_empty: bool = False,
    ) -> list[EmbedInput]:
        """Like `read`, for prompts that are keyed by their paths in the request."""
        check = partial(self._check_all, prompts, check_input, allows_empty)
        is_small = ctx.ticket.bytes < validation.QUICKLY_VALIDATED_BYTES
        if is_small and len(prompts) <= QUICKLY_READ_INPUTS:
            inputs, parts = check()
        else:
            size = validation.QUICKLY_VALIDATED_BYTES
            inputs, parts = await self.pipeline.threads.run(check, ctx, size)
        if not parts and not options.ByteSize():
            return inputs
        processing = read_options(options, self.info.media_options, self.settings)
        if not self._media:
            raise invalid("media_options", f"{self.info.name} takes only text")
        loaded = await self._media.load(
            parts, processing, read_page_options(options), math.inf, ctx
        )
        files = iter(loaded)
        return [paged for given in inputs for paged in _with_pages(given, files)]

    def _check_all(
        self,
        prompts: Mapping[str, api.Prompt],
        check_input: Callable[[EmbedInput], None],
        allows_empty: bool,
    ) -> tuple[list[EmbedInput], list[validation.MediaPart]]:
        """Returns the inputs without their pages, and the files of them all."""
        inputs = []
        for index, (field, prompt) in enumerate(prompts.items()):
            if allows_empty and not prompt.ListFields():
                inputs.append(EmbedInput(index, field, Conversation([ChatMessage("user", ("",))])))
            else:
                inputs.append(self._check(index, field, prompt))
            check_input(inputs[-1])
        return inputs, [part for given in inputs for part in given.conversation.files]

    def _check(self, index: int, field: str, prompt: api.Prompt) -> EmbedInput:
        text = prompt.text
        if sum(map(bool, (text, prompt.token_ids, prompt.content, prompt.messages))) != 1:
            raise invalid(field, "must be text or token ids or content, and not empty")
        if prompt.token_ids:
            return EmbedInput(index, field, Conversation(()), token_ids=prompt.token_ids)
        if text:
            return EmbedInput(index, field, Conversation([ChatMessage("user", (text,))]))
        if prompt.messages:
            limits = self.settings.limits
            messages = validation.read_messages(field, prompt.messages, self.info, limits)
        else:
            parts = validation.read_parts(f"{field}.content", prompt.content, self.info)
            if len(parts) == 1 and isinstance(parts[0], validation.MediaPart):
                parts = (replace(parts[0], field=field),)  # The client may have written no list.
            messages = [ChatMessage("user", parts)]
        if not any(part for message in messages for part in message.parts):
            raise invalid(field, "must not be empty")
        return EmbedInput(index, field, Conversation(messages), is_chat=bool(prompt.messages))


def _with_pages(given: EmbedInput, files: Iterator[list[LoadedMedia]]) -> list[EmbedInput]:
    """Gives an input its own files, which are the next ones in `files`."""
    own = list(itertools.islice(files, len(given.conversation.files)))
    if len(own) == 1:
        return [replace(given, pages=[page], page=page.number) for page in own[0]]
    conversation = given.conversation.with_pages([len(file) for file in own])
    pages = [page for file in own for page in file]
    return [replace(given, conversation=conversation, pages=pages)]
