import contextlib
import json
import os
import re
import signal
import sqlite3
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support import tiny
from support.cluster import chat, eventually, local_cluster, paused
from support.documents import ENCRYPTION, pdf, text_at, tiff
from support.processes import WHISPER, background
from support.recordings import clip, recording, spoken
from triptych.services.bulk.folder_job import Tally
from triptych.services.bulk.journal import Journal
from triptych.services.cli import batch_folder
from triptych.services.cli.batch_progress import estimate_pages, progress_line
from triptych.services.cli.main import app

PAGES = [text_at(5 * number, 30, 30, f"Page {number}") for number in range(1, 7)]
PICTURE = tiny.to_bytes(tiny.picture(0))
ASK = ("--prompt", "Read.", "--max-tokens", 6)
SAMPLES = Path(__file__).parent


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, from `in` to `out`. A SetupError is in `exception`."""
    monkeypatch.setattr(batch_folder, "interrupt_on_signals", lambda: None)

    def run(cluster, *flags, out="out"):
        arguments = ("batch", tmp_path / "in", tmp_path / out, "--address", cluster.address, *flags)
        return CliRunner().invoke(app, list(map(str, arguments)))

    return run


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def index(out):
    lines = (out / "index.jsonl").read_bytes().splitlines()
    return {row["file"]: row for row in map(json.loads, lines)}


def pages(path):
    return json.loads(path.read_bytes())["pages"]


def expected(cluster, file, page=""):
    request = chat([("user", [file, "Read."])], max_tokens=6)
    request.media_options.pages = page
    return cluster.generate(request).choices[0].text


def test_each_file_of_an_untidy_folder_ends_on_its_own(cluster, run, tmp_path):
    book = pdf(*PAGES[:3])
    fax = tiff(tiny.picture(1), tiny.picture(2))
    good = {"a.pdf": book, "a.png": PICTURE, "sub/deep/FAX.TIF": fax, "really-a-pdf.jpg": book}
    good |= {os.fsdecode(b"caf\xe9\n\x1b[2J"): PICTURE, "x" * 251 + ".png": PICTURE}
    bad = {"empty.pdf": b"", "locked.pdf": pdf(*PAGES, trailer_keys=ENCRYPTION)}
    bad |= {"cut.png": PICTURE[:200], "page.PDF": b"<html>Not found</html>"}
    others = {".DS_Store": b"\0", ".git/a.png": PICTURE, "notes.txt": b"Notes"}
    folder = write(tmp_path / "in", good | bad | others | {"a.wav": recording(tiny.sound(0, 1))})
    (folder / "sub/loop").symlink_to(folder)
    (folder / "self").symlink_to("self")
    os.mkfifo(folder / "pipe.pdf")
    (folder / "a.png").chmod(0o600)

    result = run(cluster, *ASK, "--format", "json", out="in/out")
    rows = index(out := folder / "out")
    failed = {name for name, row in rows.items() if row["status"] == "failed"}
    skipped = {name for name, row in rows.items() if row["status"] == "skipped"}
    assert (result.exit_code, len(rows), failed) == (1, 17, {*bad, "self"})
    assert skipped == {".DS_Store", ".git", "notes.txt", "a.wav", "sub/loop", "pipe.pdf"}
    assert all(f"{name}: {rows[name]['status']}: " in result.stderr for name in failed | skipped)
    assert "password" in rows["locked.pdf"]["reason"]
    assert "\x1b" not in result.stderr and "caf\\xe9\n\x1b[2J" in rows
    assert len(list(out.rglob("*.json"))) == len(good)
    for name, file, count in (("a.pdf", book, 3), ("sub/deep/FAX.TIF", fax, 2)):
        texts = [expected(cluster, file, str(number + 1)) for number in range(count)]
        assert [page["text"] for page in pages(out / rows[name]["result"])] == texts
        assert len(set(texts)) == count
    assert (out / "a.png.json").stat().st_mode & 0o777 == 0o600


def test_a_pdf_may_be_past_the_limits_of_a_request(vision_model, run, tmp_path):
    write(tmp_path / "in", {"long.pdf": pdf(*(page + " " * 30_000 for page in PAGES))})
    with local_cluster(vision_model, "epd", limits={"pages": 2, "request_mb": 0.1}) as cluster:
        result = run(cluster, *ASK)
    marks = re.findall(r"<!-- page (\d)(.*?) -->", (tmp_path / "out/long.pdf.md").read_text())
    assert marks == [(str(number), ": cut off") for number in range(1, 7)]
    assert (result.exit_code, "Pages: 0 answered, 6 cut off" in result.stderr) == (3, True)


def test_only_what_has_changed_is_asked_again(cluster, run, tmp_path):
    folder = write(tmp_path / "in", {"a.pdf": pdf(*PAGES[:2]), "b.png": PICTURE})
    out = tmp_path / "out"

    def earlier(*flags):
        found = re.search(r"(\d+) done earlier", run(cluster, *flags).stderr)
        return int(found[1]) if found else 0

    assert earlier(*ASK) == 0
    first = (out / "a.pdf.md").read_bytes()
    (out / "a.pdf.md").unlink()
    (out / "b.png.md").write_text("Edited")
    (folder / "b.png").touch()
    assert earlier(*ASK) == 3
    assert ((out / "a.pdf.md").read_bytes(), (out / "b.png.md").read_text()) == (first, "Edited")
    (folder / "b.png").rename(folder / "c.png")
    write(folder, {"a.pdf": pdf(*PAGES[2:4])})
    assert (earlier(*ASK), list(index(out))) == (1, ["a.pdf", "c.png"])
    assert (out / "a.pdf.md").read_bytes() != first
    assert earlier(*ASK, "--format", "json") == 3
    assert earlier(*ASK, "--dpi", 72) == earlier("--prompt", "Other.", "--max-tokens", 6) == 0
    write(folder, {"a.pdf": b""})
    assert (earlier(*ASK), (out / "a.pdf.md").exists()) == (1, False)
    with local_cluster(tiny.write_vision_model(tmp_path / "model", seed=1), "epd") as cluster:
        assert earlier(*ASK) == 0  # It has the same name.


def test_answers_follow_a_schema_and_the_formats_are_those_of_version_1(cluster, run, tmp_path):
    write(tmp_path / "in", {"a.pdf": pdf(*PAGES[:2]), "empty.png": b"", "notes.txt": b"Notes"})
    (schema := tmp_path / "schema").write_text(json.dumps({"const": {"a": "é"}}), "utf-16")
    run(cluster, "--prompt", "Read.", "--schema", schema)
    assert [page["data"] for page in pages(tmp_path / "out/a.pdf.json")] == [{"a": "é"}] * 2
    stored = (SAMPLES / "version-1.index.jsonl").read_text()
    assert (tmp_path / "out/index.jsonl").read_text() == stored
    (tmp_path / "in/empty.png").unlink()
    assert run(cluster, "--prompt", "Read.", "--schema", schema).exit_code == 0


def test_a_journal_of_version_1_opens(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal")) as database:
        database.executescript((SAMPLES / "version-1.journal.sql").read_text())
    with contextlib.closing(Journal(tmp_path / "journal")) as journal:
        record = journal.find_file(Path("a.pdf"))
        answers = journal.answers(record.content, record.recipe.split()[0])
        assert [(page, answer.status) for page, answer in answers] == [
            (1, "answered"),
            (2, "answered"),
        ]


def test_a_job_that_cannot_work_is_refused(cluster, run, tmp_path):
    write(tmp_path, {"in/a.png": PICTURE, "mine/a.png.md": b"Mine", "schema": b'{"type": "no"}'})
    assert "--prompt" in str(run(cluster).exception)
    assert "of their own" in str(run(cluster, *ASK, out="in").exception)
    assert "other files" in str(run(cluster, *ASK, out="mine").exception)
    assert "schema" in str(run(cluster, *ASK, "--schema", tmp_path / "schema").exception)
    assert "not JSON" in str(run(cluster, *ASK, "--schema", tmp_path / "in/a.png").exception)
    with contextlib.closing(Journal(tmp_path / "out/.triptych/journal.sqlite")):
        assert "another job" in str(run(cluster, *ASK).exception)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_it_resumes_at_the_page(cluster, run, tmp_path, number, status):
    folder = write(tmp_path / "in", {"a.pdf": pdf(*PAGES)})
    runner = cluster.service("prefill").runner
    flags = (*ASK, "--concurrency", 1, "--address", cluster.address)
    before = cluster.metric("requests_total")
    with background("batch", folder, tmp_path / "out", *flags) as process:
        eventually(lambda: cluster.metric("requests_total") >= before + 3)
        with paused(runner, "step") as entered:
            assert entered.wait(60)
            process.send_signal(number)
            assert process.wait(60) == status
    assert not (tmp_path / "out/a.pdf.md").exists()
    assert re.search(r"; [1-5] done earlier", run(cluster, *ASK).stderr)
    run(cluster, *ASK, out="whole")
    assert (tmp_path / "out/a.pdf.md").read_bytes() == (tmp_path / "whole/a.pdf.md").read_bytes()


def test_progress_has_the_rate_of_this_run_and_the_time_left():
    tally = Tally(files_met=10, pages_met=100, pages_asked=30, pages_earlier=50)
    line = progress_line(tally, estimate_pages(tally, files=20), seconds=60)
    assert line == "80 of about 200 pages, 0.50 pages/s, 0:04:00 left"


@pytest.mark.slow
def test_videos_and_recordings_are_asked_about(architecture, family_model, run, tmp_path):
    video = clip([tiny.picture(seed, 64, 64) for seed in range(4)])
    write(tmp_path / "in", {"a.mov": video, "a.wav": recording(tiny.sound(1, 1.5))})
    for model, taken, left in (
        (architecture("qwen2_audio")[0], "a.wav", "a.mov"),
        (family_model("qwen2_5_vl")[0], "a.mov", "a.wav"),
    ):
        with local_cluster(model, "epd") as cluster:
            run(cluster, *ASK)
        rows = index(tmp_path / "out")
        assert (rows[taken]["result"], rows[left]["status"]) == (f"{taken}.md", "skipped")


@pytest.mark.slow
def test_a_speech_model_transcribes(run, tmp_path):
    write(tmp_path / "in", {"a.wav": recording(spoken("The weather is fine today."))})
    with local_cluster(WHISPER) as cluster:
        assert run(cluster, "--format", "json").exit_code == 0
    [page] = pages(tmp_path / "out/a.wav.json")
    assert "today" in page["text"] and page["segments"][0]["end"] > 0
