"""What a download of weights says of its progress."""

import os
import queue

import pytest

from support.hub import mock_hub, use_mock_hub
from triptych.runners.loading import download_progress, hub
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.runners.loading.download_progress import reporting_downloads, watching

COMMIT = "1" * 40
MB = 10**6


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(download_progress, "POLL_SECONDS", 0.005)


@pytest.fixture
def site(tmp_path, monkeypatch):
    files = {"config.json": '{"a": 1}', "model.safetensors": os.urandom(12 * MB)}
    with mock_hub({COMMIT: files}, {"main": COMMIT}) as server:
        use_mock_hub(monkeypatch, server, tmp_path)
        yield server


def test_the_share_counts_whole_files_and_each_newest_partial_one(tmp_path):
    phrases = queue.SimpleQueue()
    (tmp_path / "one").write_bytes(os.urandom(MB))
    abandoned = tmp_path / "two.old.incomplete"
    abandoned.write_bytes(os.urandom(2 * MB))
    os.utime(abandoned, (0, 0))
    (tmp_path / "two.new.incomplete").touch()
    (tmp_path / "other.incomplete").write_bytes(os.urandom(MB))
    with reporting_downloads(phrases.put), watching("a/b", tmp_path, {"one": MB, "two": 3 * MB}):
        assert phrases.get(timeout=60) == "downloading a/b: 25% of 4 MB"
        (tmp_path / "next").write_bytes(os.urandom(MB))
        (tmp_path / "next").replace(tmp_path / "two.new.incomplete")
        assert phrases.get(timeout=60) == "downloading a/b: 50% of 4 MB"
    assert phrases.get(timeout=60) == ""


def test_the_hubs_own_client_is_followed_in_the_midst_of_a_file(site):
    phrases = []

    def listen(phrase):
        phrases.append(phrase)
        if phrase.endswith("87% of 12 MB"):  # The client writes 10 MiB at a time.
            site.may_finish.set()

    site.may_finish.clear()
    with reporting_downloads(listen):
        Checkpoint.open("a/b")
        assert "downloading a/b: 87% of 12 MB" in phrases
        assert phrases[-1] == ""
        phrases.clear()
        Checkpoint.open("a/b")
    assert not phrases


def test_with_no_terminal_and_no_listener_it_is_logged(site, monkeypatch):
    lines = []
    monkeypatch.setattr(
        download_progress.log, "info", lambda text, *values: lines.append(text % values)
    )
    hub.Repository("a/b").download(["model.safetensors"], progress=True)  # As an encoder does.
    assert lines[0].startswith("Downloading a/b: ")
    assert lines[0].endswith("% of 12 MB.")
