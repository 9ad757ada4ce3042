"""Runs the commands that a page of the docs prints."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from support.processes import COMMAND, ROOT, background, free_ports

HTTP_ADDRESS = "127.0.0.1:8000"
GRPC_ADDRESS = "127.0.0.1:50051"
SECONDS = 500

# A reader keeps `triptych serve` in a terminal of its own, so here it goes to the background.
# A tiny model seldom ends an answer, for which a batch job exits with 3.
PRELUDE = """
set -euo pipefail
server=
stop_server() {{ if [ -n "$server" ]; then kill $server; wait $server; fi; }}
trap stop_server EXIT
triptych() {{
  case $1 in
    serve)
      stop_server
      {command} "$@" {serve_flags} >&2 &
      server=$!
      until curl -sf -o /dev/null http://{http}/health/accepting; do
        kill -0 $server
        sleep 0.2
      done
      ;;
    batch) {command} "$@" --address {grpc} || [ $? = 3 ] ;;
    adapter | ask | scale | status) {command} "$@" --address {grpc} ;;
    *) {command} "$@" ;;
  esac
}}
"""


class Block(NamedTuple):
    language: str
    code: str


def blocks(page):
    """Returns the fenced blocks of a page, whose path is relative to the checkout."""
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", (ROOT / page).read_text())
    return [Block(*block) for block in found]


def as_shell(block):
    """A YAML or TOML block that starts with `# PATH` writes that file. Other languages than these,
    `sh` and `python` are only for reading."""
    if block.language == "sh":
        return block.code
    text = f"<<'END_OF_BLOCK'\n{block.code}END_OF_BLOCK\n"
    if block.language == "python":
        return f"{sys.executable} - {text}"
    path = re.match(r"# (\S+)\n", block.code)
    if path and block.language in ("yaml", "toml"):
        return f'mkdir -p "$(dirname {path[1]})"\ncat > {path[1]} {text}'
    return ""


def run_guide(page, folder, models=None, stand_ins="", cluster=None, only="", serve_flags=()):
    """Runs a page's blocks in order, in one shell, and returns what they printed.

    `folder` is the reader's checkout and home. `models` has a folder to stand in for each hub name.
    `stand_ins` is shell that runs first, such as a function in place of `pip`. A page that starts
    no server calls `cluster`. With `only`, just the blocks that contain that text run.
    """
    if cluster:
        grpc = cluster.address
        http = cluster.url.removeprefix("http://")
    else:
        grpc_port, http_port = free_ports(2)
        grpc = f"127.0.0.1:{grpc_port}"
        http = f"127.0.0.1:{http_port}"
        serve_flags = ("--grpc-port", str(grpc_port), "--http-port", str(http_port), *serve_flags)
    links = {name: ROOT / name for name in ("deploy", "services")} | (models or {})
    for name, target in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)

    steps = "".join(as_shell(block) for block in blocks(page) if only in block.code)
    assert steps, f"{page} has nothing to run"
    steps = steps.replace(GRPC_ADDRESS, grpc).replace(HTTP_ADDRESS, http)
    assert not re.search(r"localhost|Client\(\)", steps), "this would call a default address"
    flags = shlex.join(["--no-ray", *serve_flags])
    prelude = PRELUDE.format(command=COMMAND, serve_flags=flags, http=http, grpc=grpc)
    printed = folder / "printed.txt"
    script = f"{prelude}{stand_ins}\nexec > {printed}\n{steps}"
    with background("-c", script, command="bash", cwd=folder, env=_environment(folder)) as shell:
        assert shell.wait(SECONDS) == 0, printed.read_text(errors="replace")
    return printed.read_text(errors="replace")


def _environment(home):
    """Only the home moves, so that downloaded models are still found."""
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return os.environ | {"HOME": str(home), "XDG_CACHE_HOME": cache}
