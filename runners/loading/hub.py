"""Downloads from the Hugging Face hub, file by file, into the cache that other programs share."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading import download_progress, model_cache

PARALLEL_FILES = 8  # As many as the hub's own client takes.
# A token belongs to one hub, so these go to another process together.
ENDPOINT = "HF_ENDPOINT"
TOKEN = "HF_TOKEN"
HUB_VARIABLES = (ENDPOINT, TOKEN)
NO_TOKEN = "HF_HUB_DISABLE_IMPLICIT_TOKEN"


def hub_environment() -> dict[str, str]:
    """This process's hub, for `use_hub` in another."""
    return {name: os.environ[name] for name in (*HUB_VARIABLES, NO_TOKEN) if name in os.environ}


def use_hub(environment: Mapping[str, str]) -> None:
    """Takes on another process's hub, such that no token is sent to a hub that is not its own."""
    endpoint = environment.get(ENDPOINT)
    own_endpoint = os.environ.get(ENDPOINT)
    if own_endpoint and not endpoint:
        return  # This node keeps its mirror, and the other's token is for the public hub.
    if endpoint and endpoint != own_endpoint and not environment.get(TOKEN):
        os.environ[NO_TOKEN] = "1"
    for name in environment.keys() & {*HUB_VARIABLES, NO_TOKEN}:
        os.environ[name] = environment[name]


class Repository:
    """One commit of a hub repository, named NAME or NAME@REVISION. Opening it asks the hub."""

    def __init__(self, model: str, commit: str | None = None) -> None:
        """A `commit` takes the place of the name's revision."""
        from huggingface_hub import HfApi, constants

        self._model = model
        self._name, revision = split_revision(model)
        self._revision = commit or revision
        # The hub's client reads these variables only at import, which may precede `use_hub`.
        endpoint = os.environ.get(ENDPOINT, "").rstrip("/") or None
        self._api = HfApi(endpoint, token=False if os.environ.get(NO_TOKEN) == "1" else None)
        # Some mirrors cannot list a tree, which `snapshot_download` needs. All can do this.
        with _as_setup_error(model):
            seconds = constants.HF_HUB_ETAG_TIMEOUT  # Without one, this call waits for ever.
            info = self._api.model_info(self._name, revision=self._revision, timeout=seconds)
        self.commit = info.sha
        self.files = [file.rfilename for file in info.siblings or ()]
        self._folder: Path | None = None

    def download(self, files: Sequence[str], progress: bool = False) -> Path:
        """Returns the commit's folder in the cache, once it has these files."""

        def fetch(file: str) -> Path:
            revision = self._folder.name if self._folder else self._revision
            path = self._api.hf_hub_download(self._name, file, revision=revision)
            return Path(path).parents[file.count("/")]

        if missing := [file for file in files if file not in self.files]:
            raise SetupError(f"the hub's {self._model} has no {missing[0]}")
        watching = self._watching(files) if progress else contextlib.nullcontext()
        with _as_setup_error(self._model), _progress_bars(progress), watching:
            # The first file is asked for by revision, so that the cache records its commit, for
            # starts with no network. The others are of that commit, even if a branch moves on.
            if not self._folder:
                self._folder = fetch(files[0])
                model_cache.hold(self._folder.name)
                files = files[1:]
            with ThreadPoolExecutor(PARALLEL_FILES) as pool:
                list(pool.map(fetch, files))
        return self._folder

    def _watching(self, files: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        revision = self._folder.name if self._folder else self._revision
        try:
            sizes = {each.etag: each.size or 0 for each in self._metadata(files, revision)}
        except Exception:  # The download asks again, with retries, and reports any lasting fault.
            return contextlib.nullcontext()
        own = repo_folder_name(repo_id=self._name, repo_type="model")
        blobs = Path(constants.HF_HUB_CACHE, own, "blobs")
        return download_progress.watching(self._name, blobs, sizes)

    def sizes(self, files: Sequence[str]) -> list[int]:
        if missing := [file for file in files if file not in self.files]:
            raise SetupError(f"the hub's {self._model} has no {missing[0]}")
        with _as_setup_error(self._model):
            return [each.size or 0 for each in self._metadata(files, self._revision)]

    def _metadata(self, files: Sequence[str], revision: str | None) -> list[Any]:
        """Asks for each file's size and ETag as a download does first, as any mirror can answer."""
        from huggingface_hub import hf_hub_url

        def ask(file: str) -> Any:
            url = hf_hub_url(self._name, file, revision=revision, endpoint=self._api.endpoint)
            return self._api.get_hf_file_metadata(url=url)

        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return list(pool.map(ask, files))


def download(model: str, files: Sequence[str]) -> Path:
    """Downloads a repository's files as they are now. If the hub fails, cached copies will do."""
    try:
        return Repository(model).download(files)
    except SetupError:
        if (folder := cached_folder(model, files[0])) and all((folder / f).exists() for f in files):
            return folder
        raise


def newest_commit(model: str, file: str) -> str:
    """Asks the hub for a revision's commit, and caches one of its files under that revision."""
    repository = Repository(model)
    folder = repository.download([file])  # If it fails, the hub's client may give an older copy.
    return repository.commit or folder.name


def split_revision(model: str) -> tuple[str, str | None]:
    """Parts a hub name from its @REVISION. A folder's name stays whole."""
    name, _, revision = (model, "", "") if Path(model).is_dir() else model.partition("@")
    return name, revision or None


def cached_folder(model: str, file: str) -> Path | None:
    """Returns the cache's folder for a model, if it has this file. Its name is the commit."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        name, revision = split_revision(model)
        if isinstance(path := try_to_load_from_cache(name, file, None, revision), str):
            folder = Path(path).parent
            model_cache.hold(folder.name)
            return folder if folder.exists() else None
    return None


@contextlib.contextmanager
def _progress_bars(wanted: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with contextlib.ExitStack() as stack:
        if not wanted and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def _has_token() -> bool:
    from huggingface_hub import get_token

    return os.environ.get(NO_TOKEN) != "1" and bool(get_token())


@contextlib.contextmanager
def _as_setup_error(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError:
        name, revision = split_revision(model)
        raise SetupError(f"the hub's {name} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        step = "with the account of HF_TOKEN" if _has_token() else "and set HF_TOKEN"
        raise SetupError(f"{model} is gated: accept its terms {step}") from None
    except errors.RepositoryNotFoundError:  # The hub does not say which of these it is.
        private = "and HF_TOKEN may not read it" if _has_token() else "and needs HF_TOKEN"
        cause = f"on the hub it is either private {private}, or does not exist"
        raise SetupError(f"model {model!r} is not a folder, and {cause}") from None
    except errors.HFValidationError:
        raise SetupError(f"model {model!r} is neither a folder nor on the hub") from None
    except Exception as error:  # The hub client's transport errors share no base class.
        root = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        if isinstance(root, errors.HfHubHTTPError):
            cause = f"the hub answered {root.response.status_code}"
            if root.response.status_code in (401, 403):
                cause += "; check HF_TOKEN"
        else:
            cause = "the hub is out of reach: " + str(root).strip().partition("\n")[0]
        raise SetupError(f"model {model!r} is not a folder, and {cause}") from None
