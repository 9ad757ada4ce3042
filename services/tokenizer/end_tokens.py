"""The tokens that end an answer. The gateway stops at them, and the LM's grammars end in them.

Publishers name them in several files, which often disagree, so every one that is named counts.
"""

import contextlib
import re
from dataclasses import dataclass

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.chat_template import (
    ChatTemplate,
    TemplateRefusedError,
    processor_template,
    tokenizer_template,
)
from triptych.services.tokenizer.token_names import TokenNames


@dataclass(frozen=True)
class EndToken:
    """A token that ends an answer. Without the vocabulary, its id or its text may be unknown."""

    id: int | None
    text: str | None

    def __str__(self) -> str:
        if self.id is None or self.text is None:
            return self.text or str(self.id)
        return f"{self.text} ({self.id})"


def end_tokens(checkpoint: Checkpoint, names: TokenNames) -> list[EndToken]:
    ids = list(checkpoint.end_tokens())
    for config in (checkpoint.config, checkpoint.config.get("text_config") or {}):
        stated = config.get("eos_token_id")
        ids += [stated] if isinstance(stated, int) else stated or []
    spellings = {id_: text for text, id_ in names.added_tokens.items()}
    found = [EndToken(id_, spellings.get(id_)) for id_ in ids if id_ >= 0]
    for text in (names.named_tokens.get("eos_token"), _end_of_turn(checkpoint, names)):
        if text and (text in names.added_tokens or not names.added_tokens):
            found.append(EndToken(names.added_tokens.get(text), text))
    return list(dict.fromkeys(found))


def end_token_ids(checkpoint: Checkpoint, names: TokenNames) -> list[int]:
    return [token.id for token in end_tokens(checkpoint, names) if token.id is not None]


def _end_of_turn(checkpoint: Checkpoint, names: TokenNames) -> str | None:
    """The tag that the checkpoint's own template writes straight after an assistant's answer."""
    source = processor_template(checkpoint) or tokenizer_template(checkpoint) or ""
    for content in ("probe_text", [{"type": "text", "text": "probe_text"}]):
        messages = [{"role": role, "content": content} for role in ("user", "assistant")]
        # A broken template stops nothing here, since the config may replace it.
        with contextlib.suppress(SetupError, TemplateRefusedError):
            text = ChatTemplate(source, names.named_tokens).render(messages, None, {})
            _, found, after = text.rpartition("probe_text")
            if found and (tag := re.match(r"\s*(<[^<>\s]+>|\[[^][\s]+\])", after)):
                return tag[1]
    return None
