"""The benchmark's JSON. docs/performance.md describes its fields."""

import contextlib
import json
import time
import traceback
from dataclasses import asdict
from importlib import metadata

VERSION = 1


class Report:
    """Is written again after each change, so a part that is stopped keeps what it has measured."""

    def __init__(self, part, scale, device_name, folder):
        self._path, self.failed = folder / f"gpu-{part}.json", False
        self._started = time.monotonic()
        self.data = {
            "version": VERSION,
            "part": part,
            "device": device_name,
            "libraries": {name: metadata.version(name) for name in ("torch", "transformers")},
            "scale": asdict(scale),
            "complete": False,
            "limits": {},
            "results": {},
            "errors": {},
        }
        folder.mkdir(parents=True, exist_ok=True)
        self._write()

    def limit(self, name, value):
        self.data["limits"][name] = value
        self._say(f"{name}: {value:.4g}")
        self._write()
        return value

    def add(self, name, value, unit, reference=None, target=None):
        """A `target` is for the ratio of the value to the `reference`, a pair of name and value."""
        result, line = {"value": value, "unit": unit}, f"{name}: {value:.4g} {unit}"
        if reference:
            ratio = value / reference[1] if reference[1] else None
            result |= {"reference": reference[0], "reference_value": reference[1]}
            result |= {"ratio": ratio, "target": target}
            line += f", {ratio:.2f} of {reference[0]}" if ratio is not None else ""
            line += f" (target {target})" if target else ""
        self.data["results"][name] = result
        self._say(line)
        self._write()

    @contextlib.contextmanager
    def attempt(self, name):
        """Records a failure within it, and lets the measurements after it go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.data["errors"][name], self.failed = f"{type(error).__name__}: {error}"[:2000], True
            self._write()

    def finish(self):
        self.data["complete"] = True
        self._write()
        print(f"Wrote {self._path}" + f"; failed: {list(self.data['errors'])}" * self.failed)

    def _say(self, line):
        print(f"{time.monotonic() - self._started:4.0f} s  {line}", flush=True)

    def _write(self):
        self._path.write_text(json.dumps(self.data, indent=1) + "\n")
