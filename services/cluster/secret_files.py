"""Keys that come as files. Kubernetes renews a mounted Secret, but never a pod's variables."""

import contextlib
import os
from pathlib import Path

from triptych.services.cluster.release import FORWARDED_ENV

SECRETS_FOLDER = "TRIPTYCH_SECRETS_FOLDER"  # Each of its files is named for a variable.


def read_secret_files() -> None:
    """Sets each variable that replicas take from this process to its file's content.

    A missing or empty file changes nothing, so that no mistake leaves a gateway without a key.
    """
    folder = os.environ.get(SECRETS_FOLDER)
    if not folder:
        return
    for name in FORWARDED_ENV:
        with contextlib.suppress(FileNotFoundError):
            if value := Path(folder, name).read_text().strip():
                os.environ[name] = value
