"""What a model's chat template can express, and how any conversation is fitted to that."""

import re
from collections.abc import Collection
from dataclasses import astuple

from triptych.runners.execution.family import ModelFamily
from triptych.services.gateway.prompt import rewrites, syntax
from triptych.services.gateway.prompt.content import QUESTION, MessageRenderer, probe_exchange
from triptych.services.gateway.request.output_format import THINK_TAGS
from triptych.services.tokenizer.chat_template import (
    ChatTemplate,
    Json,
    TemplateRefusedError,
    default_processor_template,
    processor_template,
    tokenizer_template,
)
from triptych.services.tokenizer.end_tokens import end_tokens
from triptych.services.tokenizer.token_names import TokenNames

# A token that begins and ends with a symbol, such as <think> or [INST]. Words, runs of white space
# and runs of one symbol are ordinary text, wherever a template has them.
_TAG = re.compile(r"\s*(?!(.)\1*\s*$)[^\w\s▁].+[^\w\s▁]\s*")


class ChatFormat:
    """A model's chat template, with its syntax of tool calls and reasoning."""

    def __init__(self, family: ModelFamily, names: TokenNames, source: str | None = None) -> None:
        """A `source` from the config replaces the checkpoint's template."""
        self._may_lose_text = bool(source)  # An operator's template may leave text out on purpose.
        source, tool_source = (source, None) if source else _sources(family)
        self.source = source or ""  # It is empty for a base model, which cannot chat.
        template = tool_template = ChatTemplate(self.source, names.named_tokens)
        if tool_source:
            tool_template = ChatTemplate(tool_source, names.named_tokens)
        self.variables = template.variables | tool_template.variables

        markers = family.processor.markers if family.processor else {}
        self._without_tools = MessageRenderer(template, markers, with_tools=False)
        self._with_tools = probed = MessageRenderer(tool_template, markers, with_tools=True)
        self.native_syntax = syntax.native_syntax(probed)
        self.tool_call_syntax = self.native_syntax or syntax.PLAIN_SYNTAX
        self._keeps_text_with_calls = probed.keeps(probe_exchange("?", ["?"]))
        self._keeps_tool_media = all(
            probed.keeps(probe_exchange("", [{"type": kind.value}])) for kind in markers
        )
        self.reasoning_tags = syntax.reasoning_tags(probed)
        if THINK_TAGS.end in names.added_tokens or THINK_TAGS.end in self.source:
            self.reasoning_tags = self.reasoning_tags or THINK_TAGS

        # A template may build a tag from pieces, which only its output shows.
        probes = [[{"role": "system", "content": ["?"]}, QUESTION], probe_exchange("", ["?"])]
        probes.append([QUESTION, {"role": "assistant", "content": ["?"]}, QUESTION])
        written = [r.probe(probe) for r in (self._without_tools, probed) for probe in probes]
        written += [self.source, tool_source or "", *rewrites.TAGS, *markers.values()]
        written += astuple(self.reasoning_tags) if self.reasoning_tags else ()
        if family.processor and markers:  # One that lacks its files has no markers.
            written += family.processor.placeholders
        written += [token.text or "" for token in end_tokens(family.checkpoint, names)]
        # The added tokens that give a chat its structure, whether or not they are flagged special.
        self.control_tokens = _tags_in("\n".join(written), names.added_tokens)

    def render(
        self, messages: list[Json], tools: list[Json], allowed: Collection[str], variables: Json
    ) -> str:
        """Renders a conversation with all its text and files, or raises TemplateRefusedError."""
        if self.native_syntax is None:
            callable_ = [tool for tool in tools if tool["function"]["name"] in allowed]
            messages = rewrites.tools_as_text(messages, callable_)
            tools = []
        else:
            if not self._keeps_text_with_calls:
                messages = rewrites.text_before_calls(messages)
            if self.native_syntax.between is None:
                messages = rewrites.one_call_a_message(messages)
            if not self._keeps_tool_media:
                messages = rewrites.move_tool_media(messages)
        renderer = self._with_tools if tools else self._without_tools
        tried = None
        for candidate in rewrites.plainer_conversations(messages):
            if candidate != tried and renderer.keeps(candidate, variables):
                return renderer.render(candidate, tools or None, variables)
            tried = candidate
        text = renderer.render(messages, tools or None, variables)  # It may give its own reason.
        if not self._may_lose_text:
            raise TemplateRefusedError("it would leave out some of their text or files")
        return text


def _tags_in(text: str, added_tokens: Collection[str]) -> list[str]:
    return [name for name in added_tokens if _TAG.fullmatch(name) and name in text]


def _sources(family: ModelFamily) -> tuple[str | None, str | None]:
    """The template that transformers would choose, and any other that it would use with tools."""
    checkpoint = family.checkpoint
    if family.processor:
        source = processor_template(checkpoint) or default_processor_template(checkpoint)
        if source:
            return source, None
    source = tokenizer_template(checkpoint) or processor_template(checkpoint)
    return source, tokenizer_template(checkpoint, "tool_use")
