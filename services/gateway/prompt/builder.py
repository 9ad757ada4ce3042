"""Renders chat messages into tokens, and places media units among them."""

import itertools
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from triptych.runners.execution.family import ModelFamily
from triptych.runners.interface.media import MediaPlan
from triptych.runners.interface.request import MediaItem, Unit
from triptych.services.gateway.prompt.chat_format import ChatFormat
from triptych.services.gateway.prompt.content import marker_pattern
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.gateway.request.validation import ChatMessage, Conversation, MediaPart
from triptych.services.tokenizer.chat_template import Json, TemplateRefusedError
from triptych.services.tokenizer.tokenizer import Tokenizer

# Put after the text that the answer is to continue, to find its end in the rendered chat.
CONTINUATION_MARK = "CONTINUE0FROM0HERE"
NO_TEMPLATE = (
    "this model has no chat template; send a raw prompt, or serve it with --chat-template "
    "(chat_template in the config)"
)

Page = tuple[MediaPlan, Sequence[bytes]]  # A picture, a video or a sound, and its units' hashes.


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, and the places of its media units among them."""

    tokens: list[int]
    items: tuple[MediaItem, ...] = ()
    # The format says whether the model may reason, and whether the prompt has opened that.
    output_format: OutputFormat = field(default_factory=OutputFormat)


class PromptBuilder:
    """Builds prompts with a model's chat template, or with the `source` that replaces it."""

    def __init__(
        self, family: ModelFamily, tokenizer: Tokenizer, source: str | None = None
    ) -> None:
        self._processor = family.processor
        self._tokenizer = tokenizer
        self.chat_format = ChatFormat(family, tokenizer, source)
        tokenizer.reserve(self.chat_format.control_tokens)
        self._marker = marker_pattern(self._processor.markers if self._processor else {})
        placeholders = self._processor.placeholders if self._processor else ()
        self.placeholder_ids = set(map(tokenizer.token_to_id, placeholders))
        runs = (f"({pattern})(?:{pattern})*+" for pattern in map(re.escape, placeholders))
        self._placeholder_runs = re.compile("|".join(runs))

    def is_templated(self, text: str) -> bool:
        """Whether a client's text has a file's marker or a special token, as a template writes."""
        return bool(self._marker.search(text) or self._tokenizer.special_token_in(text))

    def write_raw(
        self,
        text: str,
        add_special_tokens: bool | None,
        parse_special: bool,
        files: Sequence[Sequence[Page]] = (),
    ) -> Prompt:
        """Builds a prompt with no template. Each file's pages take the place of one marker."""
        text = text if parse_special else self._tokenizer.escape(text)
        if not files:
            return Prompt(self._encode(text, add_special_tokens))
        assert self._processor
        texts = self._marker.split(text)
        if len(texts) != len(files) + 1:
            markers = " or ".join(self._processor.markers.values())
            cause = f"must have {markers} once for each of its {len(files)} files"
            raise invalid("prompt", f"{cause}, not {len(texts) - 1}")
        for placeholder in self._processor.placeholders:
            if placeholder in "".join(texts):
                raise invalid("prompt", f"has a {placeholder} that stands for no file")
        return self._interleave(texts, files, add_special_tokens)

    def write(
        self,
        chat: Conversation,
        files: Sequence[Page] = (),
        add_special_tokens: bool | None = None,
    ) -> Prompt:
        """Builds a chat's prompt. `files` has the plan and hashes of each media part, in order."""
        text = self._render(chat)
        tags = self.chat_format.reasoning_tags
        ending = text.rstrip()
        output_format = OutputFormat()
        if tags and not ending.endswith(tags.end):
            output_format = OutputFormat(tags, starts_in_reasoning=ending.endswith(tags.start))
        if self._processor is None:
            return Prompt(self._tokenizer.encode(text, bool(add_special_tokens)), (), output_format)
        texts = self._marker.split(text)
        if len(texts) != len(files) + 1:
            cause = f"the chat template placed {len(texts) - 1} of {len(files)} files"
            raise invalid("messages", cause)
        prompt = self._interleave(texts, [[page] for page in files], add_special_tokens)
        return Prompt(prompt.tokens, prompt.items, output_format)

    def _interleave(
        self, texts: list[str], files: Sequence[Sequence[Page]], add_special_tokens: bool | None
    ) -> Prompt:
        """Tokenizes texts with a file's pages between each two, and finds the pages' units."""
        assert self._processor
        text = texts[0]
        for pages, after in zip(files, texts[1:], strict=True):
            text += "".join(plan.text for plan, _ in pages) + after
        tokens = self._encode(text, add_special_tokens)
        positions = (i for i, token in enumerate(tokens) if token in self.placeholder_ids)
        items = []
        for plan, hashes in itertools.chain.from_iterable(files):
            own = list(itertools.islice(positions, plan.tokens))
            spans, layout = self._processor.place(plan, own)
            units = (Unit(mm_hash, *span) for mm_hash, span in zip(hashes, spans, strict=True))
            items.append(MediaItem(tuple(units), layout))
        return Prompt(tokens, tuple(items))

    def _encode(self, text: str, add_special_tokens: bool | None) -> list[int]:
        """As in transformers' processors, the tokenizer adds a start token if the text has none."""
        if add_special_tokens is None:
            start_token = self._tokenizer.named_tokens.get("bos_token")
            add_special_tokens = not (start_token and text.startswith(start_token))
        lengths = deque[int]()

        def shorten(run: re.Match[str]) -> str:
            placeholder = run[run.lastindex or 0]
            lengths.append(len(run[0]) // len(placeholder))
            return placeholder

        # Placeholders are most of a prompt with files, so each run of them is tokenized as one.
        text = self._placeholder_runs.sub(shorten, text) if self.placeholder_ids else text
        tokens = []
        for token in self._tokenizer.encode(text, add_special_tokens):
            if token in self.placeholder_ids:
                tokens += [token] * lengths.popleft()
            else:
                tokens.append(token)
        return tokens

    def _render(self, chat: Conversation) -> str:
        if not self.chat_format.source:
            raise invalid("messages", NO_TEMPLATE)
        escape = self._tokenizer.escape_json
        for name in chat.variables.keys() - self.chat_format.variables:
            known = ", ".join(sorted(self.chat_format.variables)) or "none"
            cause = f"the template has no {name[:80]!r}; it has {known}"
            raise invalid("chat_template_kwargs", cause)
        messages = [self._message(message) for message in chat.messages]
        if chat.continue_final_message:
            messages[-1]["content"][-1] += f"{CONTINUATION_MARK} "
        variables = chat.default_variables | {"add_generation_prompt": chat.add_generation_prompt}
        if effort := chat.reasoning_effort:  # A template ignores those that it does not read.
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= escape(chat.variables)
        try:
            text = self.chat_format.render(
                messages, escape(chat.tools), chat.allowed_tools, variables
            )
        except TemplateRefusedError as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        if not chat.continue_final_message:
            return text
        text, found, after = text.rpartition(CONTINUATION_MARK)
        if not found:
            raise invalid("continue_final_message", "the chat template leaves that message out")
        return text if after.startswith(" ") else text.rstrip()  # The template trims its messages.

    def _message(self, turn: ChatMessage) -> Json:
        """An assistant's text keeps tags such as </think>, by which templates take it apart."""
        tokenizer = self._tokenizer
        escape = tokenizer.escape_special if turn.role == "assistant" else tokenizer.escape
        content = [
            {"type": part.kind.value} if isinstance(part, MediaPart) else escape(part)
            for part in turn.parts
        ]
        message: Json = {"role": turn.role, "content": content}
        for key, value in turn.extras.items():
            message[key] = escape(value) if isinstance(value, str) else tokenizer.escape_json(value)
        return message
