"""The processes in which decoders run."""

import os
import signal

import psutil
import pytest

from support import decoder_jobs
from support.cluster import eventually, question, tokens_of
from support.processes import ROOT, is_alive
from support.tiny import picture
from triptych.services.media import jobs, workers

FILE = workers.SharedFile(b"\x10")


@pytest.fixture(autouse=True)
def workers_that_import_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{os.environ.get('PYTHONPATH', '')}")
    workers._end_idle()


def test_a_worker_is_kept_through_errors_and_jobs_that_are_left_early():
    [pid] = workers.call(decoder_jobs.own_pid, FILE)
    with workers.stream(decoder_jobs.squares, FILE, [1, 2, 3]) as pictures:
        assert next(pictures).shape == (1, 1, 3)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        workers.call(decoder_jobs.broken, FILE)
    assert workers.call(decoder_jobs.own_pid, FILE) == [pid] != [os.getpid()]


def test_pictures_of_any_size_arrive_whole():
    sides = [3, 900, 2, 4800, 901, 4801]  # The largest exceed what a window keeps.
    for _ in range(2):
        with workers.stream(decoder_jobs.squares, FILE, sides) as pictures:
            seen = [(len(pixels), pixels.min(), pixels.max()) for pixels in pictures]
        assert seen == [(side, 16 + side % 7, 16 + side % 7) for side in sides]


def test_a_worker_that_died_while_idle_fails_no_file():
    [pid] = workers.call(decoder_jobs.own_pid, FILE)
    process = psutil.Process(pid)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_alive(process))
    assert workers.call(decoder_jobs.own_pid, FILE) != [pid]


def test_a_file_that_crashes_its_decoder_fails_alone(cluster, reference, monkeypatch):
    monkeypatch.setattr(jobs, "pictures", decoder_jobs.pictures_or_crash)
    pictures = [picture(130, 12, 9), picture(131, 13, 9), picture(132, 14, 9)]
    before, fatal, after = (cluster.generate.future(question(p, max_tokens=4)) for p in pictures)
    assert "messages[0].content[0]: the file is damaged" in fatal.exception().details()
    for call, image in ((before, pictures[0]), (after, pictures[2])):
        assert tokens_of(call.result()) == reference.greedy([("user", [image])], 4)[1]
