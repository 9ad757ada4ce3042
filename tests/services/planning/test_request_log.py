"""Traffic from the lines that a real gateway writes, and from them as collectors keep them."""

import gzip
import logging
import re

import grpc
import pytest

from support.cluster import eventually, question
from support.tiny import picture
from triptych.runners.interface.errors import SetupError
from triptych.services.planning.request_log import read_request_log
from triptych.services.runtime.logs import LOG_FILE, configure_logging

# Of release 0.1.0, which logged no media_rows.
LINE = (
    "{} INFO gateway-1: Request ended. request_id=a outcome={} prompt_tokens=90 completion_tokens=7"
    " cached_tokens=16 media_units=2 encoded_units=1 seconds=0.5{}\n"
)
KEPT_AS = {
    "as written": lambda text: text,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "by kubectl": lambda text: re.sub(r"(?m)^(?=.)", "[pod/a/ray] 2026-01-01T10:11:12.1Z ", text),
    "by Ray": lambda text: re.sub(r"(?m)^(.+)$", "\x1b[36m(Actor pid=7)\x1b[0m \\1\x1b[0m", text),
    "from a web page": lambda text: text.replace(" ", "\xa0"),
    "among others": lambda text: f"Starting\n\n{{not JSON\n{text}Stopped.",
}


@pytest.fixture(scope="module", params=["text", "json"])
def logged(request, shared_cluster, tmp_path_factory):
    """A log's text, and the usage of its answers."""
    file, logger = tmp_path_factory.mktemp("log") / "log", logging.getLogger("triptych")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("handlers", "propagate", "level"):
            patch.setattr(logger, name, getattr(logger, name))
        patch.setenv(LOG_FILE, str(file))
        configure_logging(request.param, "gateway-1")
        asked = question("Hi", max_tokens=3), *[question(picture(77), request.param)] * 2
        usages = [shared_cluster.generate(each).usage for each in asked]
        with pytest.raises(grpc.RpcError):
            shared_cluster.generate(question("Hi", top_p=7))
        eventually(lambda: file.read_text().count("Request ended") == 4)
        logger.handlers[0].close()
    return file.read_text(), usages


@pytest.mark.parametrize("form", KEPT_AS)
def test_a_real_log_gives_its_requests(logged, form, tmp_path):
    (file := tmp_path / "log").write_bytes(KEPT_AS[form](logged[0]).encode())
    shapes = read_request_log(file, None, None).shapes
    counts = [
        (u.prompt_tokens, u.completion_tokens, u.cached_tokens, u.encoded_units) for u in logged[1]
    ]
    assert [shape[:4] for shape in shapes] == counts
    assert shapes[2].cached_tokens and shapes[1].unit_rows


def test_the_rate_counts_refusals_and_runs_over_midnight(tmp_path):
    times = "23:59:40", "23:59:50", "00:00:00", "23:59:59", "00:00:20"
    outcomes = "ok", "overloaded", "ok", "invalid_request", "ok"
    text = "".join(LINE.format(*pair, "") for pair in zip(times, outcomes, strict=True))
    (file := tmp_path / "log").write_text(text)
    traffic = read_request_log(file, None, None)
    assert (traffic.rate, len(traffic.shapes)) == (3 / 40, 3)


def test_a_log_of_several_models_needs_a_choice(tmp_path):
    (file := tmp_path / "log").write_text(
        "".join(LINE.format("10:00:00", "ok", m) for m in ("", " model=b", " model=b"))
    )
    with pytest.raises(SetupError, match="'', 'b'; choose one with --log-model"):
        read_request_log(file, None, None)
    assert [len(read_request_log(file, key, None).shapes) for key in ("", "b")] == [1, 2]


GOOD = LINE.format("10:00:00", "ok", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "log has no line 'Request ended.'"),
        (GOOD.encode("utf-16"), "log is not UTF-8"),
        (gzip.compress(GOOD.encode(), mtime=0), "log is not UTF-8"),
        ((GOOD + GOOD[:70]).encode(), "log:2: seconds: Field required"),
        (GOOD.replace("=90", "=many").encode(), "log:1: prompt_tokens: "),
        (b'\n{"message": "Request ended.", "outc', "log:2: the line is damaged"),
    ],
)
def test_a_bad_log_is_named_with_its_line(tmp_path, content, message):
    (file := tmp_path / "log").write_bytes(content)
    with pytest.raises(SetupError, match=re.escape(message)):
        read_request_log(file, None, None)
