"""Build hook: puts the client's part of the repository's source in a wheel or an sdist.

The wheel has no path in common with the full package's, so pip can install or remove either one
without harm to the other. Its copy of `triptych` lies in a folder of its own; see loader.py.
"""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "triptych_client"
# The client and all that it imports. The patterns name kinds of file, so that no key is shipped.
SOURCES = (
    "LICENSE",
    "deploy/pkg/triptych/__init__.py",
    "deploy/pkg/triptych/py.typed",
    "connectors/__init__.py",
    "connectors/channels.py",
    "connectors/tls.py",
    "protos/__init__.py",
    "protos/v1/*.proto",
    "protos/v1/*.py",
    "protos/v1/*.pyi",
    "runners/__init__.py",
    "runners/interface/__init__.py",
    "runners/interface/errors.py",
    "services/__init__.py",
    "services/client/*.py",
    "services/runtime/__init__.py",
    "services/runtime/keys.py",
)


class ClientHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        files = build_data["force_include"]
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()
        repository = root / "repository" if is_sdist else root.parents[2]
        for pattern in SOURCES:
            paths = sorted(repository.glob(pattern))
            if not paths:
                raise FileNotFoundError(f"{repository} has no {pattern}; build in a whole checkout")
            for path in paths:
                files[str(path)] = self._destination(path.relative_to(repository).as_posix())
        if self.target_name == "wheel":
            files[str(root / "loader.py")] = "triptych.py"
            # Type checkers and editors run no loader, but they follow a .pth file.
            self._scratch = tempfile.TemporaryDirectory()
            path_file = Path(self._scratch.name, f"{FOLDER}.pth")
            path_file.write_text(f"{FOLDER}\n")
            files[str(path_file)] = path_file.name

    def _destination(self, name: str) -> str:
        if self.target_name == "sdist":
            return f"repository/{name}"
        return f"{FOLDER}/triptych/{name.removeprefix('deploy/pkg/triptych/')}"
