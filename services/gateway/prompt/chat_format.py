"""What a model's chat template can express, and how any conversation is fitted to that."""

from collections.abc import Collection

from triptych.runners.execution.family import ModelFamily
from triptych.services.gateway.prompt import rewrites, syntax
from triptych.services.gateway.prompt.content import MessageRenderer, probe_exchange
from triptych.services.gateway.request.output_format import THINK_TAGS
from triptych.services.tokenizer.chat_template import (
    ChatTemplate,
    Json,
    TemplateRefusedError,
    processor_template,
    tokenizer_template,
)
from triptych.services.tokenizer.token_names import TokenNames

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}Assistant:"
)


class ChatFormat:
    """A model's chat template, with its syntax of tool calls and reasoning."""

    def __init__(self, family: ModelFamily, names: TokenNames, source: str | None = None) -> None:
        """A `source` from the config replaces the checkpoint's template."""
        self._may_lose_text = bool(source)  # An operator's template may leave text out on purpose.
        source, tool_source = (source, None) if source else _sources(family)
        self.source, self.is_plain = source or PLAIN_TEMPLATE, not source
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

    def render(
        self, messages: list[Json], tools: list[Json], allowed: Collection[str], variables: Json
    ) -> str:
        """Renders a conversation with all its text and files, or raises TemplateRefusedError."""
        if self.native_syntax is None:
            callable_ = [tool for tool in tools if tool["function"]["name"] in allowed]
            messages, tools = rewrites.tools_as_text(messages, callable_), []
        else:
            if not self._keeps_text_with_calls:
                messages = rewrites.text_before_calls(messages)
            if self.native_syntax.between is None:
                messages = rewrites.one_call_a_message(messages)
            if not self._keeps_tool_media:
                messages = rewrites.move_tool_media(messages)
        renderer, tried = self._with_tools if tools else self._without_tools, None
        for candidate in rewrites.plainer_conversations(messages):
            if candidate != tried and renderer.keeps(candidate, variables):
                return renderer.render(candidate, tools or None, variables)
            tried = candidate
        text = renderer.render(messages, tools or None, variables)  # It may give its own reason.
        if not self._may_lose_text:
            raise TemplateRefusedError("it would leave out some of their text or files")
        return text


def _sources(family: ModelFamily) -> tuple[str | None, str | None]:
    """The template that transformers would choose, and any other that it would use with tools."""
    checkpoint = family.checkpoint
    if family.processor and (source := processor_template(checkpoint)):
        return source, None
    source = tokenizer_template(checkpoint) or processor_template(checkpoint)
    return source, tokenizer_template(checkpoint, "tool_use")
