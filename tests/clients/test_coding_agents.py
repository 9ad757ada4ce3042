"""Codex CLI and Claude Code, as npm installs them. agent_turn.py runs each with its server."""

import json
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# A network with only loopback, and processes that all end with the first.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
# What each agent sends back after its first call, if it has understood that call.
FIRST_RESULTS = {"codex": r"\"goal\":null", "claude": '"type":"tool_reference"'}


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_an_agent_finishes_a_turn_with_tool_calls(agent, tmp_path):
    note = uuid.uuid4().hex
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    (tmp_path / "work/note.txt").write_text(note)
    node = Path(shutil.which("node")).parent
    environment = {
        "HOME": str(tmp_path / "home"),
        "PATH": os.pathsep.join([str(node), "/usr/bin", "/bin", "/usr/sbin", "/sbin"]),
        "PYTHONPATH": str(TESTS),
        "HF_HUB_OFFLINE": "1",
    }
    turn = [TESTS.parent / ".venv/bin/python", TESTS / "clients/agent_turn.py", agent, tmp_path]
    subprocess.run([*ISOLATED, *turn], env=environment, check=True)

    record = json.loads((tmp_path / "record.json").read_text())
    assert set(re.findall(r"HTTP/1\.1 (\d{3}) ", record["received"])) == {"200"}
    assert record["status"] == 0
    assert record["answer"].strip() == "I have read it."
    assert FIRST_RESULTS[agent] in record["sent"]
    assert note in record["sent"]
