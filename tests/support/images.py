"""Builds the CPU image with buildah, in the folder $IMAGE_STORE. For `make test-image`.

Nothing is pulled. The base is a stand-in: Debian from debootstrap, with Debian's own Python.
"""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASE, IMAGE = "localhost/python:3.11-slim-bookworm", "localhost/triptych:test"


def store():
    return Path(os.environ["IMAGE_STORE"])


def buildah_command():
    """Neither a container engine nor an overlay file system is needed this way."""
    places = [f"--root={store()}/root", f"--runroot={store()}/run"]
    return ["env", "BUILDAH_ISOLATION=chroot", "buildah", "--storage-driver=vfs", *places]


def buildah(*arguments):
    return subprocess.check_output([*buildah_command(), *map(str, arguments)], text=True).strip()


def build_base():
    container = buildah("from", "scratch")
    root = Path(buildah("mount", container))
    packages = "--include=ca-certificates,python3-venv,python-is-python3"
    debootstrap = ["debootstrap", "--variant=minbase", packages, "bookworm", root]
    subprocess.run(["unshare", "--mount", *debootstrap], check=True)
    shutil.rmtree(root / "var/cache/apt/archives")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", container, BASE)


def pip_volumes():
    """Gives the build this machine's pip settings, and the files and folders that they name."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = {}
    # The environment's settings come last, since they override those of the files.
    for line in sorted(listing.splitlines(), key=lambda line: line.startswith(":env:")):
        key, value = line.split("=", 1)
        settings[key.rsplit(".", 1)[1]] = ast.literal_eval(value).split()
    file = store() / "pip.conf"
    file.write_text("[global]\n" + "".join(f"{k} = {' '.join(v)}\n" for k, v in settings.items()))
    volumes = [f"--volume={file}:/etc/pip.conf:ro"]
    for key, values in settings.items():
        for value in values:
            path = Path(value.removeprefix("file://"))
            if path.is_absolute() and path.exists():
                # An index on disk links to files that lie beside it.
                path = path.parent if key.endswith("index-url") else path
                volumes.append(f"--volume={path}:{path}:ro")
    return volumes


def build_image():
    options = ["--pull-never", f"--file={ROOT}/deploy/docker/cpu.Dockerfile", f"--tag={IMAGE}"]
    subprocess.run([*buildah_command(), "build", *options, *pip_volumes(), ROOT], check=True)


if __name__ == "__main__":
    for name in ("buildah", "debootstrap"):
        if not shutil.which(name):
            sys.exit(f"{name} is not installed")
    build_base()
    build_image()
