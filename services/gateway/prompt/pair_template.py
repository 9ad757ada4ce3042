"""A reranker's chat template, which reads messages with the roles `query` and `document`.

sentence-transformers and vLLM both hand a pair over so, with any instruction as a system message.
"""

import contextlib
from collections.abc import Mapping, Sequence

from triptych.runners.execution.family import ModelFamily
from triptych.services.gateway.prompt.content import marker_pattern
from triptych.services.gateway.request.errors import invalid
from triptych.services.gateway.request.validation import MediaPart
from triptych.services.tokenizer.chat_template import (
    ChatTemplate,
    Json,
    TemplateRefusedError,
    processor_template,
    tokenizer_template,
)
from triptych.services.tokenizer.tokenizer import Tokenizer

NO_PAIR_TEMPLATE = (
    "this reranker has no chat template that reads the roles query and document; serve it with "
    "--chat-template (chat_template in the config)"
)
PROBES = {"query": "probe_query", "document": "probe_document", "system": "probe_instruction"}

Parts = Sequence[str | MediaPart]


class PairTemplate:
    """Renders pairs. Probing finds which roles the template wants as lists of parts."""

    def __init__(self, source: str, family: ModelFamily, tokenizer: Tokenizer) -> None:
        self.source = source
        self._template = ChatTemplate(source, tokenizer.named_tokens)
        self._tokenizer = tokenizer
        self._marker = marker_pattern(family.processor.markers if family.processor else {})
        self._listed_roles: set[str] = set()
        self.takes_pairs = self._find_form("query", "document")
        self.takes_instruction = self._find_form("system")

    def _find_form(self, *roles: str) -> bool:
        """Settles how these roles are handed over. Returns whether their text is then rendered."""
        texts = {role: [PROBES[role]] for role in ("query", "document", *roles)}
        for listed in (self._listed_roles.union(roles), self._listed_roles):
            self._listed_roles = listed
            with contextlib.suppress(TemplateRefusedError):
                text = self._render(texts)
                # A template that wants a string writes a list's repr, with the text in quotes.
                if all(PROBES[r] in text and repr(PROBES[r]) not in text for r in roles):
                    return True
        return False

    def render(self, instruction: str, query: Parts, document: Parts) -> str:
        """Returns a prompt's text, with a marker for each file. Raises RequestError."""
        messages = {"query": query, "document": document}
        if instruction and self.takes_instruction:
            messages["system"] = [instruction]
        try:
            text = self._render(messages)
        except TemplateRefusedError as error:
            raise invalid("documents", f"the model's chat template refused them: {error}") from None
        files = [part for part in (*query, *document) if isinstance(part, MediaPart)]
        placed = len(self._marker.findall(text))
        if files and placed != len(files):
            cause = f"the chat template placed {placed} of a pair's {len(files)} files"
            raise invalid(files[0].field, cause)
        return text

    def _render(self, contents: Mapping[str, Parts]) -> str:
        roles = [role for role in ("system", "query", "document") if role in contents]
        messages = [{"role": r, "content": self._content(r, contents[r])} for r in roles]
        variables: Json = {"add_generation_prompt": True}
        if "system" in contents:  # vLLM's templates read it from this variable too.
            variables["instruction"] = self._tokenizer.escape(str(contents["system"][0]))
        return self._template.render(messages, None, variables)

    def _content(self, role: str, parts: Parts) -> str | list[Json]:
        escape = self._tokenizer.escape
        if role not in self._listed_roles:
            return "\n".join(escape(part) for part in parts if isinstance(part, str))
        return [
            {"type": "text", "text": escape(p)} if isinstance(p, str) else {"type": p.kind.value}
            for p in parts
        ]


def find_pair_template(
    family: ModelFamily, tokenizer: Tokenizer, configured: str | None
) -> PairTemplate | None:
    """Returns the first template that reads pairs: the config's, or one of the checkpoint's."""
    checkpoint = family.checkpoint
    named = tokenizer_template(checkpoint, "reranker")
    for source in (
        configured,
        named,
        tokenizer_template(checkpoint),
        processor_template(checkpoint),
    ):
        # Many a chat's template would write any role, though its model knows nothing of these.
        if source and "query" in source and "document" in source:
            template = PairTemplate(source, family, tokenizer)
            if template.takes_pairs:
                return template
    return None
