"""A model's files, from a folder or the Hugging Face hub."""

import contextlib
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3
from safetensors import safe_open

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading.disk_cache import disk_cached

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
ALL_FILES = [*SMALL_FILES, "model*.safetensors"]
SUBFOLDERS = ["[!1]*/*"]  # All but the 1_Pooling of sentence-transformers.
WEIGHT_INDEX = "model.safetensors.index.json"

T = TypeVar("T")


class Checkpoint:
    """A local folder with a model's config, tokenizer and safetensors weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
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
        if Path(model).is_dir():
            return cls(Path(model))
        if model.startswith(("/", ".", "~")):
            raise SetupError(f"there is no model folder {model}")
        folder = _cached_folder(model)
        if folder and cls(folder).has_weights():
            # Another program may have cached only some of the small files, so the hub is asked
            # once. Without a network, the files at hand must do.
            with contextlib.suppress(SetupError):
                _once_per_snapshot(folder, lambda: download(model, ALL_FILES))
            return cls(_cached_folder(model) or folder)
        checkpoint = cls(download(model, SMALL_FILES))
        if check:
            check(checkpoint)
        folder = download(model, ALL_FILES, progress=True)
        _once_per_snapshot(folder, lambda: None)
        return cls(folder)

    def report_missing(self, name: str) -> None:
        """Refuses a checkpoint for lacking a small file. `triptych doctor` only notes that."""
        raise SetupError(f"{self.folder} has no {name}")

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

    def weight_files(self) -> list[Path]:
        shards = self.read_json(WEIGHT_INDEX).get("weight_map", {}).values()
        paths = [self.folder / name for name in sorted(set(shards)) or ["model.safetensors"]]
        for path in paths:
            if not path.exists():
                raise SetupError(f"{self.folder} lacks {path.name}; only safetensors are read")
        return paths

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for path in self.weight_files():
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
        return shapes

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the contents of the weights and their config, independent of their path."""
        paths = [self.folder / "config.json", *self.weight_files()]

        def hash_files() -> str:
            hasher = blake3(max_threads=blake3.AUTO)
            for path in paths:
                hasher.update_mmap(path)
            return hasher.hexdigest()

        return str(disk_cached("digest", paths, hash_files))


def split_revision(model: str) -> tuple[str, str | None]:
    """Parts a hub name from its @REVISION. A folder's name stays whole."""
    name, _, revision = (model, "", "") if Path(model).is_dir() else model.partition("@")
    return name, revision or None


def _cached_folder(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        name, revision = split_revision(model)
        if isinstance(config := try_to_load_from_cache(name, "config.json", None, revision), str):
            return Path(config).parent
    return None


def _once_per_snapshot(snapshot: Path, complete: Callable[[], object]) -> None:
    # Snapshots share the files that they have in common, so the name tells them apart.
    disk_cached(f"download {snapshot.name}", [snapshot / "config.json"], lambda: str(complete()))


def download(model: str, patterns: list[str], progress: bool = False) -> Path:
    """Downloads the files of a hub repository that match `patterns`, and returns their folder."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    quiet = not progress and not are_progress_bars_disabled()
    try:
        if quiet:
            disable_progress_bars()
        name, revision = split_revision(model)
        files: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": SUBFOLDERS}
        return Path(snapshot_download(name, revision=revision, **files))
    except errors.RevisionNotFoundError:
        raise SetupError(f"the hub's {name} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        raise SetupError(f"{model} is gated: accept its terms, then set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(f"model {model!r} is neither a folder nor on the hub") from None
    except Exception as error:  # The hub client's transport errors share no base class.
        root = error.__cause__ or error
        if isinstance(root, errors.HfHubHTTPError):
            cause = f"the hub answered {root.response.status_code}"
        else:
            cause = "the hub is out of reach: " + str(root).strip().partition("\n")[0]
        raise SetupError(f"model {model!r} is not a folder, and {cause}") from None
    finally:
        if quiet:
            enable_progress_bars()
