"""A checkpoint's tokenizer, in which only the chat template can write control tokens."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.disk_cache import disk_cached
from triptych.runners.loading.inquiry import ask, cache_kind, one_line
from triptych.services.tokenizer.escaping import Escaper

# Byte-level vocabularies spell a byte as itself if it is printable, and from U+0100 on if not.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(0x100 + i): b for i, b in enumerate(_OTHERS)}
_SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Tokenizer:
    """Encodes text and spells tokens, and keeps a user's text from becoming control tokens.

    Control tokens are the special ones, and those that a chat's format has reserved. Matching is
    off for them. Each has a secret alias instead, which `encode` puts wherever the text spells
    that token and `escape` has not broken it up.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        # transformers' classes amend tokenizer.json, so only they know the right tokenizer. The
        # disk cache spares later starts the seconds that asking them costs.
        kind = cache_kind(_describe, 3)
        files = checkpoint.small_files()
        saved = disk_cached(kind, files, lambda: ask(_describe, checkpoint.folder))
        self.named_tokens: dict[str, str] = saved["named_tokens"]  # A key is, say, "bos_token".
        self.source: str = saved["tokenizer"]
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(self.source)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self._added_by_id = tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in self._added_by_id.items()}
        special = {id_: token for id_, token in self._added_by_id.items() if token.special}
        self._special_ids = frozenset(special)
        self.size = max([tokenizer.get_vocab_size() - 1, *self._added_by_id]) + 1
        self._spellings: dict[int, bytes] = {}  # Each token's bytes, once an answer has had it.
        self._byte_level = "ByteLevel" in str(tokenizer.decoder)
        probe = tokenizer.encode(" a", add_special_tokens=False).ids
        spelled = b"".join(map(self.text_bytes, probe)).decode(errors="replace")
        self.drops_first_space: bool = spelled == f" {tokenizer.decode(probe)}"

        # No token stands for more characters than this, once `squeeze` has had the text.
        self.longest_token = max(64, *map(len, tokenizer.get_vocab()))
        self._ignores_blanks = tokenizer.encode("a  \n a").ids == tokenizer.encode("a a").ids

        secret = f"{secrets.randbits(96):029d}"
        self._break = f"@{secret}@"
        self._secret = secret
        self._aliases: dict[str, str] = {}
        self._real_ids: dict[int | None, int] = {}
        self._add_aliases(special)
        self._special = Escaper(self._aliases, self._break)
        self._control = self._special  # The special tokens, and those that `reserve` adds.

    def reserve(self, names: Collection[str]) -> None:
        """Makes control tokens of these added tokens, so that `escape` keeps them text too.

        Unlike special tokens, they still show in an answer's text.
        """
        ids = [self.added_tokens[name] for name in names if name not in self._aliases]
        tokens = {id_: self._added_by_id[id_] for id_ in ids}
        self._tokenizer.add_special_tokens([_alias_of(t, t.content) for t in tokens.values()])
        self._add_aliases(tokens)
        self._control = Escaper(self._aliases, self._break)

    def _add_aliases(self, tokens: Mapping[int, AddedToken]) -> None:
        aliases = {token.content: f"<{self._secret}:{id_}>" for id_, token in tokens.items()}
        self._tokenizer.add_tokens([_alias_of(t, aliases[t.content]) for t in tokens.values()])
        self._aliases |= aliases
        self._real_ids |= {self.token_to_id(aliases[t.content]): id_ for id_, t in tokens.items()}

    def token_to_id(self, token: str) -> int | None:
        id_: int | None = self._tokenizer.token_to_id(token)
        return id_

    def squeeze(self, text: str) -> str:
        """Shortens each run of blanks to one, if this tokenizer would do so itself."""
        return re.sub(r"[ \t\r\n]{2,}", " ", text) if self._ignores_blanks else text

    def special_token_in(self, text: str) -> str | None:
        return match[0] if (match := self._special.pattern.search(text)) else None

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of these tokens, special ones included."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def escape(self, text: str) -> str:
        """Keeps a user's text from becoming any control token."""
        return self._control.escape(text)

    def escape_special(self, text: str) -> str:
        """Like `escape`, for a model's own past text, in which reserved tokens stay tokens."""
        return self._special.escape(text)

    def escape_json(self, value: Any) -> Any:
        """Applies `escape` to every string in a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_json(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def split_added(self, text: str) -> list[str | int]:
        """Splits text into runs of plain text and the ids of the added tokens between them."""
        names = sorted((name for name in self.added_tokens if name in text), key=len, reverse=True)
        runs = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return [self.added_tokens.get(run, run) for run in runs if run]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        text = self._control.pattern.sub(lambda match: self._aliases[match[0]], text)
        batch = [text.replace(self._break, "")]
        # The batch call, unlike the single one, lets other threads run.
        [encoding] = self._tokenizer.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
        return [self._real_ids.get(id_, id_) for id_ in encoding.ids]

    def token_bytes(self, id_: int) -> bytes:
        if id_ not in self._spellings:
            self._spellings[id_] = self._spell(id_)
        return self._spellings[id_]

    def _spell(self, id_: int) -> bytes:
        if id_ in self._added_by_id:
            return str(self._added_by_id[id_].content).encode()
        # A model's output layer may be padded past its vocabulary.
        piece: str = (id_ < self.size and self._tokenizer.id_to_token(id_)) or ""
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(_SENTENCEPIECE_SPACE, " ").encode()

    def text_bytes(self, id_: int) -> bytes:
        """Returns what a token adds to an answer's text, where special tokens are not shown."""
        return b"" if id_ in self._special_ids else self.token_bytes(id_)


def _alias_of(token: AddedToken, content: str) -> AddedToken:
    # Other added tokens are normalized by default, and might then match only after a space.
    normalized = token.special and token.normalized
    return AddedToken(content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized)


def _describe(folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    kind: Any = AutoTokenizer
    if Checkpoint(folder).has_siglip_tokenizer():  # That class runs only on SentencePiece itself.
        if not (folder / "tokenizer.json").exists():
            raise SetupError(f"{folder} has no tokenizer.json; copy that of the model's base")
        kind = PreTrainedTokenizerFast
    load = partial(kind.from_pretrained, folder, trust_remote_code=False)
    try:
        # Mistral published its large vocabularies with the wrong pattern for splitting words.
        tokenizer = load(fix_mistral_regex=True)
        # The fix goes by the model's type, and would ruin a SentencePiece vocabulary of that size.
        fixed = getattr(tokenizer.backend_tokenizer, "fix_mistral_regex", False)
        if fixed and _SENTENCEPIECE_SPACE in str(tokenizer.backend_tokenizer.decoder):
            tokenizer = load(fix_mistral_regex=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise SetupError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from None
    if backend.get_vocab_size(with_added_tokens=False) < 256:
        raise SetupError(f"{folder} has no tokenizer files")
    named = tokenizer.special_tokens_map
    return {
        "tokenizer": backend.to_str(),
        "named_tokens": {name: token for name, token in named.items() if isinstance(token, str)},
    }
