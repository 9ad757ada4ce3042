"""Says how a model would chat, from whichever of its small files are at hand."""

from dataclasses import dataclass

from triptych.runners.execution.family import ModelFamily
from triptych.services.gateway.prompt.chat_format import ChatFormat
from triptych.services.gateway.request.output_format import BareKeyArguments, TaggedArguments
from triptych.services.tokenizer.end_tokens import EndToken, end_tokens
from triptych.services.tokenizer.token_names import StatedTokenNames
from triptych.services.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatSummary:
    """A model's end tokens, and a short name for its syntax of tool calls."""

    # Without a vocabulary, one token may be here twice: once by its id, and once by its text.
    end_tokens: tuple[EndToken, ...]
    tool_syntax: str


def describe_chat(family: ModelFamily) -> ChatSummary:
    """Raises SetupError for a broken file, not a missing one."""
    checkpoint = family.checkpoint
    names = Tokenizer(checkpoint) if checkpoint.has_vocabulary() else StatedTokenNames(checkpoint)
    chat_format = ChatFormat(family, names)
    if chat_format.source:
        syntax = _syntax_name(chat_format)
    elif isinstance(names, Tokenizer):  # With its vocabulary a checkpoint is taken to be whole.
        syntax = "none: it has no chat template, so chats need --chat-template"
    else:
        syntax = "unknown: no chat template among these files"
    return ChatSummary(tuple(end_tokens(checkpoint, names)), syntax)


def _syntax_name(chat_format: ChatFormat) -> str:
    if (syntax := chat_format.native_syntax) is None:
        return "Triptych's plain syntax"
    if isinstance(syntax.arguments, BareKeyArguments):
        return f"{syntax.opening}NAME{syntax.middle}{{...}}"
    if isinstance(syntax.arguments, TaggedArguments):
        name_tag = syntax.opening.rpartition(">")[2].strip()
        tag = f"{name_tag}...{syntax.middle.strip()}" if name_tag else syntax.arguments.key_start
        return f"{tag} tags"
    return "bare JSON" if syntax.trigger[0] == "{" else f"JSON in {syntax.trigger}"
