"""An EC plug-in, as a third party wrote it for release 0.1.0. shelf:///FOLDER keeps entries there.

It notes each call in the file `calls`, and refuses pushes while the file `full` exists.
"""

from pathlib import Path

from triptych.connectors.ec import EcConnector, EcError


class Shelf(EcConnector):
    def __init__(self, folder):
        self._folder = folder

    def _use(self, call, mm_hash):
        with (self._folder / "calls").open("a") as calls:
            calls.write(f"{call} {mm_hash.hex()}\n")
        return self._folder / mm_hash.hex()

    async def has(self, mm_hashes):
        return [self._use("has", mm_hash).exists() for mm_hash in mm_hashes]

    async def push(self, mm_hash, entry):
        if (self._folder / "full").exists():
            raise EcError("the shelf is full")
        self._use("push", mm_hash).write_bytes(entry)

    async def pull(self, mm_hash):
        path = self._use("pull", mm_hash)
        return path.read_bytes() if path.exists() else None

    async def close(self):
        """Nothing stays open."""


def open_shelf(url):
    if not url.startswith("shelf:///"):
        raise EcError("a shelf needs a folder")
    return Shelf(Path(url.removeprefix("shelf://")))
