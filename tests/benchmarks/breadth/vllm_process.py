"""Starts vllm_peer.py in vLLM's environment, and gives it jobs."""

import json
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

TESTS = Path(__file__).parents[2]


def _environment(python, threads):
    """The engine runs in the process that calls it, so its threads are set up here. These are the
    settings that vLLM gives to a worker process, except that no engine here pins its threads."""
    prefix = Path(python).parent.parent
    environment = os.environ | {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(TESTS),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(threads),
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
    }
    if (openmp := prefix / "lib/libiomp5.so").exists():
        environment["LD_PRELOAD"] = str(openmp)
    return environment


class VllmProcess:
    def __init__(self, python, threads, log):
        reader, writer = os.pipe()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.breadth.vllm_peer", str(writer)],
                env=_environment(python, threads),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
                bufsize=0,
            )
        os.close(writer)
        self._answers = os.fdopen(reader)
        self._failure = {"error": f"vLLM's process has ended; see {log}"}
        self._answers.readline()  # Its imports must be over before anything is timed.

    def measure(self, job, log):
        request = json.dumps({"job": asdict(job), "log": str(log)})
        try:
            self._process.stdin.write(f"{request}\n".encode())
        except BrokenPipeError:
            return self._failure
        answer = self._answers.readline()
        return json.loads(answer) if answer else self._failure

    def close(self):
        self._process.stdin.close()
        self._process.wait()
        self._answers.close()
