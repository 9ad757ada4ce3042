"""Real models for the tests."""

import functools

import huggingface_hub as hub
from huggingface_hub.utils import filter_repo_objects

from triptych.runners.loading.checkpoint import ALL_FILES, SUBFOLDERS


@functools.cache
def fetch(name):
    """Caches a model file by file, as transformers does. Some mirrors cannot list a whole tree."""
    if hub.constants.HF_HUB_OFFLINE:
        return
    revision = hub.HfApi().resolve_revision(name)
    files = [file.rfilename for file in hub.model_info(name).siblings]
    for file in filter_repo_objects(files, allow_patterns=ALL_FILES, ignore_patterns=SUBFOLDERS):
        hub.hf_hub_download(name, file, revision=revision)
