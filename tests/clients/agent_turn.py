"""Runs one turn of a coding agent against a scripted model, and writes a record of it.

test_coding_agents.py starts this in Triptych's environment, in a network namespace of its own:
    agent_turn.py AGENT FOLDER
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from conftest import served

from support import scripted_model
from support.guides import HTTP_ADDRESS, blocks
from support.scripted_model import call

PACKAGES = Path(__file__).parents[2] / ".venv-clients/npm/node_modules"
TASK = "What does note.txt say?"
READ = "cat note.txt"
LAST_ANSWER = "I have read it."
# The first call of each takes a path of its own: a namespace, and the loading of a deferred tool.
ANSWERS = {
    "codex": [call("goals.get_goal"), call("exec_command", cmd=READ), LAST_ANSWER],
    "claude": [
        call("ToolSearch", query="select:NotebookEdit", max_results=1),
        call("Bash", command=READ),
        LAST_ANSWER,
    ],
}
UNATTENDED_CODEX = """
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
"""


def from_the_guide(word, url, model):
    """Returns the guide's block that has a word, for this server."""
    [code] = [block.code for block in blocks("docs/guides/coding-agent.md") if word in block.code]
    return code.replace("coder", model).replace(f"http://{HTTP_ADDRESS}", url)


def codex(url, model):
    """Returns the command, and the variables that it needs."""
    folder = Path.home() / ".codex"
    folder.mkdir()
    config = UNATTENDED_CODEX + from_the_guide("model_provider", url, model)
    (folder / "config.toml").write_text(config)
    program = PACKAGES / "@openai/codex/bin/codex.js"
    return ["node", program, "exec", "--skip-git-repo-check", TASK], {}


def claude(url, model):
    program = PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"
    exported = re.findall(r"(\w+)=(\S+)", from_the_guide("ANTHROPIC_BASE_URL", url, model))
    variables = dict(exported) | {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return ["node", program, "--print", TASK, "--allowedTools", f"Bash({READ})"], variables


async def recorded_turn(agent, model, port, work):
    """The agent talks through a relay that keeps a copy of all bytes, and changes none."""
    sent, received = bytearray(), bytearray()

    async def copy(reader, writer, record):
        while data := await reader.read(1 << 16):
            record += data
            writer.write(data)
        writer.close()

    async def relay(from_agent, to_agent):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        both = copy(from_agent, to_server, sent), copy(from_server, to_agent, received)
        await asyncio.gather(*both, return_exceptions=True)

    listener = await asyncio.start_server(relay, "127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    command, variables = {"codex": codex, "claude": claude}[agent](url, model)
    process = await asyncio.to_thread(
        subprocess.run,
        command,
        env={name: os.environ[name] for name in ("HOME", "PATH", "DO_NOT_TRACK")} | variables,
        cwd=work,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        timeout=600,
    )
    return {
        "status": process.returncode,
        "answer": process.stdout,
        "sent": sent.decode(errors="replace"),
        "received": received.decode(errors="replace"),
    }


def main(agent, folder):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert not subprocess.check_output(["ip", "route"]), "this network must have only loopback"
    model = str(scripted_model.write(folder / "model", ANSWERS[agent]))
    with served(model) as url:
        port = int(url.rpartition(":")[2])
        record = asyncio.run(recorded_turn(agent, model, port, folder / "work"))
    (folder / "record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
