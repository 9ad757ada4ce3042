"""The fork server, with a script of the tests' own in place of Ray's worker."""

import json
import os
import resource
import subprocess
import sys

import psutil
import pytest

from support.cluster import eventually
from support.processes import background, is_alive
from triptych.services.cluster.ray import fork_client
from triptych.services.cluster.ray.fork_server import fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

WORKER = """
import json, os, random, resource, signal, sys

facts = {
    "imported": sorted({"torch", "ray", "transformers", "fastapi"} & set(sys.modules)),
    "arguments": sys.argv[1:],
    "environment": dict(os.environ),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "leads_group": os.getpgid(0) == os.getpid(),
    "waits_for_children": signal.getsignal(signal.SIGCHLD) is signal.SIG_DFL,
    "random": random.random(),
}
with open(os.environ["FACTS"] + ".part", "w") as file:
    json.dump(facts, file)
os.rename(file.name, os.environ["FACTS"])
"""
# Prints our modules that draw a random number or read the process's id while they are imported.
DRAWS_AT_IMPORT = """
import os, random, sys

def noting(function):
    def call(*arguments):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            if frame.f_code.co_name == "<module>" or "importlib" in frame.f_code.co_filename:
                break
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("triptych"):
            print(frame.f_globals["__name__"])
        return function(*arguments)
    return call

os.getpid = noting(os.getpid)
os.urandom = random._urandom = noting(os.urandom)
from triptych.services.cluster.ray.fork_server import preload
preload()
sys.stdout.flush()
os._exit(0)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fork_server(tmp_path_factory.mktemp("fork")):
        yield


def run_worker(folder, *arguments, **variables):
    script = folder / "worker.py"
    script.write_text(WORKER)
    facts = folder / "facts.json"
    facts.unlink(missing_ok=True)
    own = {fork_client.WORKER_SCRIPT: str(script), "FACTS": str(facts)}
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    subprocess.run(
        [sys.executable, fork_client.__file__, *arguments],
        env=os.environ | own | variables,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (321, most_files)),
        check=True,
    )
    eventually(facts.exists)
    return json.loads(facts.read_text())


def test_a_worker_has_the_imports_and_all_that_its_client_inherited(server, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    arguments = ["--worker-id=1", "--runtime-env-hash=0"]
    first = run_worker(tmp_path, *arguments, CUDA_VISIBLE_DEVICES="3")
    assert first["imported"] == ["ray", "torch"]
    assert first["arguments"] == arguments
    assert first["environment"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert "OMP_NUM_THREADS" not in first["environment"], "Ray sets it from the actor's CPUs"
    assert first["open_files"] == 321
    assert first["leads_group"] and first["waits_for_children"]
    assert run_worker(tmp_path)["random"] != first["random"]


def test_a_worker_with_a_runtime_environment_is_not_forked(server, tmp_path):
    assert run_worker(tmp_path, "--runtime-env-hash=-5")["imported"] == []


def test_workers_start_without_the_server_once_it_has_died(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    earlier = set(psutil.Process().children())
    with fork_server(tmp_path_factory.mktemp("fork")):
        [process] = set(psutil.Process().children()) - earlier
        process.kill()
        facts = run_worker(tmp_path, "--worker-id=1")
    assert (facts["imported"], facts["arguments"]) == ([], ["--worker-id=1"])


def test_a_folder_too_long_for_a_socket_gets_no_server(tmp_path, monkeypatch):
    monkeypatch.delenv(fork_client.SOCKET_PATH, raising=False)
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    with fork_server(folder):
        assert fork_client.SOCKET_PATH not in os.environ


@pytest.mark.slow
def test_the_server_ends_when_its_parent_is_killed(tmp_path_factory):
    code = (
        "import pathlib, signal, sys\n"
        "from triptych.services.cluster.ray.fork_server import fork_server\n"
        "with fork_server(pathlib.Path(sys.argv[1])):\n"
        "    print('started', flush=True); signal.pause()"
    )
    with background("-c", code, tmp_path_factory.mktemp("fork"), command=sys.executable) as parent:
        eventually(lambda: "started" in parent.output())
        [process] = psutil.Process(parent.pid).children()
        parent.kill()
        eventually(lambda: not is_alive(process))


def test_no_preloaded_module_makes_a_value_that_replicas_must_not_share():
    printed = subprocess.check_output([sys.executable, "-c", DRAWS_AT_IMPORT], text=True)
    # That module's number only has to be unknown to clients.
    assert set(printed.split()) == {"triptych.runners.interface.ngram_ban"}
