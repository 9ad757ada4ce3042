"""Build hook: compiles the native kernels into the wheel, or in place for an editable install."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = Path(self.root, "runners", "backends", "cpu")
        build = runpy.run_path(str(kernels / "build.py"))["build"]
        if version == "editable":
            build(kernels)
            return
        self._scratch = tempfile.TemporaryDirectory()
        for library in build(Path(self._scratch.name)):
            build_data["force_include"][str(library)] = (
                f"triptych/runners/backends/cpu/{library.name}"
            )
            # The libraries have a C interface, so one wheel serves every Python version.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
