"""A model's files, from a folder or the Hugging Face hub."""

import contextlib
import functools
import json
import re
import time
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3
from safetensors import SafetensorError, safe_open

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading import hub, model_cache
from triptych.runners.loading.disk_cache import cache_home, disk_cached, make_private_folder

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# Where else small files are read: sentence-transformers' modules, and named chat templates.
SUBFOLDER = re.compile(r"\d+_\w+|additional_chat_templates")
VOCABULARY_FILES = ("tokenizer.json", "*.model", "merges.txt", "vocab.txt", "tekken.json")
WEIGHT_INDEX = "model.safetensors.index.json"
HUB_RETRY_SECONDS = 3600  # After the hub has failed, a cached model is used for this long unasked.

T = TypeVar("T")


class WeightsSummary(NamedTuple):
    """All that a process which computes nothing needs to know of a checkpoint's weights."""

    digest: str
    # The tensors' shapes, as compressed JSON, for checking adapters. Those of experts, which no
    # adapter changes, are left out, so this is some kilobytes for any model.
    shapes: bytes
    # Pairs of a name and a digest, for the files that `digest` covers. With these, a process may
    # fetch only some of those files, and still know that it has this checkpoint.
    file_digests: tuple[tuple[str, str], ...] = ()


class Checkpoint:
    """A local folder with a model's config, tokenizer and safetensors weights."""

    def __init__(self, folder: Path, summary: WeightsSummary | None = None) -> None:
        """With a `summary`, the folder needs no weights for `digest` and `tensor_shapes`."""
        self.folder = folder
        self._summary = summary
        self._part: list[str] = []  # The weights' files that are read, if not all.
        self.config = self.read_json("config.json")
        if not self.config:
            raise SetupError(f"{folder} is not a checkpoint: it has no config.json")

    @classmethod
    def open(
        cls, model: str, check: Callable[["Checkpoint"], object] | None = None
    ) -> "Checkpoint":
        """Opens a folder, or a hub model from the cache, or downloads it. A hub name may end in
        @REVISION, which is a branch, a tag or a commit.

        `check` sees a download before its weights are fetched, and may refuse it by raising.
        """
        if folder := _own_folder(model):
            return cls(folder)
        if (folder := hub.cached_folder(model, "config.json")) and cls(folder).has_weights():
            checkpoint = cls(small_files_folder(model))
            if checkpoint.has_weights():  # An index that was not cached may name other files.
                return checkpoint
        repository = hub.Repository(model)
        checkpoint = cls(_download_small_files(repository))
        if check:
            check(checkpoint)
        if missing := [name for name in checkpoint.weight_names() if name not in repository.files]:
            raise SetupError(f"{model} lacks {missing[0]}; only safetensors are read")
        checkpoint._download_weights(repository)
        return checkpoint

    def _download_weights(self, repository: hub.Repository) -> None:
        model_cache.prune()
        repository.download(self.weight_names(), progress=True)

    def fetch_part(self, model: str, names: list[str]) -> None:
        """Downloads only these files of weights, and checks them by the summary's digests."""
        assert self._summary
        self._part = names
        if not self.has_weights():
            self._download_weights(hub.Repository(model))
        deployed = dict(self._summary.file_digests)
        for path in self._hashed_files():
            if _hash_files([path]) != deployed.get(path.name):
                raise SetupError(f"{path} is not as it was deployed; delete it from the cache")

    def report_missing(self, name: str) -> None:
        """Refuses a checkpoint for lacking a small file. `triptych doctor` only notes that."""
        raise SetupError(f"{self.folder} has no {name}")

    def has_vocabulary(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in VOCABULARY_FILES)

    def has_siglip_tokenizer(self) -> bool:
        """Whether its tokenizer is that of the first SigLIP. SigLIP 2 has Gemma's."""
        return self.read_json("tokenizer_config.json").get("tokenizer_class") == "SiglipTokenizer"

    def has_weights(self) -> bool:
        with contextlib.suppress(SetupError):
            return bool(self.weight_files())
        return False

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns a JSON file's object, which is empty if there is no such file."""
        return self._read(name, dict)

    def read_list(self, name: str) -> list[Any]:
        return self._read(name, list)

    def _read(self, name: str, kind: Callable[..., T]) -> T:
        path = self.folder / name
        try:
            return kind(json.loads(path.read_bytes())) if path.exists() else kind()
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"cannot read {path}: {error}") from None

    def end_tokens(self) -> list[int]:
        config = self.config
        sources = (self.read_json("generation_config.json"), config, config.get("text_config", {}))
        stated = (source.get("eos_token_id") for source in sources)
        ends: Any = next((ids for ids in stated if ids is not None), [])
        return ends if isinstance(ends, list) else [ends]

    def small_files(self) -> list[Path]:
        return sorted(path for pattern in SMALL_FILES for path in self.folder.glob(pattern))

    def files_of_tensors(self) -> dict[str, str]:
        """Each tensor's file, by the index. Weights that are one file have no index."""
        return dict(self.read_json(WEIGHT_INDEX).get("weight_map", {}))

    def weight_names(self) -> list[str]:
        return self._part or sorted(set(self.files_of_tensors().values())) or ["model.safetensors"]

    def weight_files(self) -> list[Path]:
        paths = [self.folder / name for name in self.weight_names()]
        for path in paths:
            if not path.exists():
                raise SetupError(f"{self.folder} lacks {path.name}; only safetensors are read")
        return paths

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        if self._summary:
            stated = json.loads(zlib.decompress(self._summary.shapes))
            return {name: tuple(shape) for name, shape in stated.items()}
        shapes: dict[str, tuple[int, ...]] = {}
        for path in self.weight_files():
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        return shapes

    def tensor_names(self) -> list[str]:
        """Lists the weights' tensors, or else those in their index. Empty if neither is here."""
        with contextlib.suppress(SetupError, SafetensorError, OSError):
            return list(self.tensor_shapes())
        return list(self.files_of_tensors())

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the contents of the weights and their config, independent of their path."""
        if self._summary:
            return self._summary.digest
        return _hash_files(self._hashed_files())

    def _hashed_files(self) -> list[Path]:
        return [self.folder / "config.json", *self.weight_files()]

    def summarize(self, by_file: bool = False) -> WeightsSummary:
        """`by_file` hashes the weights a second time, if they are in several files."""
        try:
            shapes = {n: s for n, s in self.tensor_shapes().items() if ".experts." not in n}
        except SafetensorError as error:
            raise SetupError(f"cannot read the weights in {self.folder}: {error}") from None
        paths = self._hashed_files() if by_file and len(self.weight_names()) > 1 else []
        file_digests = tuple((path.name, _hash_files([path])) for path in paths)
        return WeightsSummary(self.digest, zlib.compress(json.dumps(shapes).encode()), file_digests)


def _hash_files(paths: list[Path]) -> str:
    def read_all() -> str:
        hasher = blake3(max_threads=blake3.AUTO)
        for path in paths:
            hasher.update_mmap(path)
        return hasher.hexdigest()

    return str(disk_cached("digest", paths, read_all))


def is_local(model: str) -> bool:
    """Whether a model can be opened without downloading its weights."""
    return bool(_own_folder(model)) or Checkpoint(small_files_folder(model)).has_weights()


def at_commit(model: str) -> str:
    """Returns NAME@COMMIT for a hub model, which means the same on every node. A folder stays."""
    if _own_folder(model):
        return model
    return f"{hub.split_revision(model)[0]}@{small_files_folder(model).name}"


def small_file_digests(model: str) -> dict[str, str]:
    """Hashes a folder's small files, by name. A hub model gets none: its commit says it all."""
    if not (folder := _own_folder(model)):
        return {}
    paths = {str(p.relative_to(folder)): p for p in (*folder.glob("*"), *folder.glob("*/*"))}
    try:
        small = {name: path for name, path in paths.items() if _is_small(name) and path.is_file()}
        return {name: blake3(path.read_bytes()).hexdigest(8) for name, path in small.items()}
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None


def small_files_folder(model: str) -> Path:
    """Returns a folder as it is, or else a folder with a hub model's small files, from the cache
    or downloaded. It never fetches weights."""
    if folder := _own_folder(model):
        return folder
    if not (cached := hub.cached_folder(model, "config.json")):
        return _download_small_files(hub.Repository(model))
    _complete_small_files(model, cached)
    return cached


def _complete_small_files(model: str, folder: Path) -> None:
    """Asks the hub once for small files that another program may have left out of the cache.

    Without a network, the files at hand must do. A failure is noted on disk, so that the other
    processes do not each wait for theirs, unless the model is useless as it is.
    """
    failure = cache_home() / "triptych" / f"hub-failed-{folder.name}"
    with contextlib.suppress(OSError):
        is_recent = time.time() - failure.stat().st_mtime < HUB_RETRY_SECONDS
        if is_recent and Checkpoint(folder).has_vocabulary():
            return
    try:
        _once_per_commit(folder, lambda: _download_small_files(hub.Repository(model, folder.name)))
    except SetupError:
        with contextlib.suppress(OSError):
            make_private_folder(failure.parent)
            failure.touch()


def _own_folder(model: str) -> Path | None:
    """Returns the folder that `model` names, or None if it is a hub name."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".", "~")):
        raise SetupError(f"there is no model folder {model}")
    return None


def _is_small(name: str) -> bool:
    path = PurePosixPath(name)
    is_read = len(path.parts) == 1 or SUBFOLDER.fullmatch(str(path.parent))
    return bool(is_read) and any(map(path.match, SMALL_FILES))


def _download_small_files(repository: hub.Repository) -> Path:
    folder = repository.download(["config.json", *filter(_is_small, repository.files)])
    _once_per_commit(folder, lambda: None)
    return folder


def _once_per_commit(folder: Path, complete: Callable[[], object]) -> None:
    # Commits share the files that they have in common, so the folder's name tells them apart.
    disk_cached(f"small files {folder.name}", [folder / "config.json"], lambda: str(complete()))
