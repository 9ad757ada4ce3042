import json
import shutil
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from support.cluster import chat, local_cluster
from support.processes import free_ports, triptych


def line(number, **changes):
    body = {"messages": [{"role": "user", "content": f"Go\u2028{number}"}], "temperature": 0}
    body |= {"max_tokens": 12} | changes
    request = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions"}
    return json.dumps(request | {"body": body}, ensure_ascii=False)


def records(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bad_lines_are_named_and_the_rest_go_on(cluster, tmp_path, encoding):
    lines = [line(1), "", "{oops", line(1), line(5, top_p=2), "[]", line(7, n=0), line(8)]
    (source := tmp_path / "in").write_text("\n".join(lines), encoding, newline="\r\n")
    result = triptych("batch", source, out := tmp_path / "out", "--address", cluster.address)
    assert (result.returncode, "2 answered, 5 failed" in result.stderr) == (1, True)
    causes = {3: "not JSON", 4: "the custom_id 'r1'", 5: "top_p", 6: "custom_id", 7: "n:"}
    assert all(f"{source}:{number}: {cause}" in result.stderr for number, cause in causes.items())
    responses = {r["custom_id"]: r["response"] for r in records(out) if r["response"]}
    assert {id_: r["status_code"] for id_, r in responses.items()} == {
        "r1": 200,
        "r5": 400,
        "r7": 400,
        "r8": 200,
    }
    expected = cluster.generate(chat([("user", ["Go\u20288"])])).choices[0].text
    assert ChatCompletion(**responses["r8"]["body"]).choices[0].message.content == expected


def test_it_waits_for_a_full_server_and_resumes(text_model, tmp_path):
    (source := tmp_path / "in").write_text("\n".join([*map(line, range(8)), "bad"]))
    out = tmp_path / "out"
    assert (
        "again to resume"
        in triptych("batch", source, out, "--address", f"127.0.0.1:{free_ports(1)[0]}").stderr
    )
    with local_cluster(text_model, limits={"requests": 8}) as cluster:
        triptych("batch", source, out, "--address", cluster.address)
        whole = out.read_text().splitlines(keepends=True)
        out.write_text("".join(whole[:4]) + whole[4][:30])  # As a killed run leaves it.
        kept = sum("not JSON" not in text for text in whole[:4])
        resumed = triptych("batch", source, out, "--address", cluster.address)
        assert f"{8 - kept} answered, 1 failed, {kept} done earlier" in resumed.stderr
        assert out.read_text().startswith("".join(whole[:4]))
        assert sorted(str(r["custom_id"]) for r in records(out)) == [
            "None",
            *(f"r{n}" for n in range(8)),
        ]

        (other := tmp_path / "other").write_text(kept := line(1))
        assert (
            "not a file of results"
            in triptych("batch", source, other, "--address", cluster.address).stderr
        )
        assert other.read_text() == kept


def run(cluster, source, lines):
    source.write_text("\n".join(lines))
    return triptych("batch", source, source.with_name("out"), "--address", cluster.address)


def answer_lengths(path):
    bodies = [(r["custom_id"], r["response"]["body"]) for r in records(path) if r["response"]]
    return sorted((id_, body["usage"]["completion_tokens"]) for id_, body in bodies)


def of_length(number, tokens):
    return line(number, max_tokens=tokens, ignore_eos=True)


def test_a_changed_request_is_answered_again_and_its_old_answer_is_kept_apart(cluster, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.touch(0o600)
    run(cluster, source, [of_length(1, 2), of_length(2, 2), "{oops", of_length(4, 2)])
    respaced = json.dumps(json.loads(of_length(1, 2)), separators=(",", ":"))
    result = run(cluster, source, [respaced, of_length(2, 5), of_length(3, 3)])
    assert "2 answered, 0 failed, 1 done earlier" in result.stderr
    assert answer_lengths(out) == [("r1", 2), ("r2", 5), ("r3", 3), ("r4", 2)]
    assert not any(record["error"] for record in records(out))
    assert answer_lengths(tmp_path / "out.superseded") == [("r2", 2)]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_stored_results_with_and_without_hashes_are_resumed(cluster, tmp_path):
    """The sample's r1 has no hash, r2 has one of version 1, and r3 has failed with a 500."""
    source = tmp_path / "in"
    out = shutil.copyfile(Path(__file__).with_name("version-1.results.jsonl"), tmp_path / "out")
    stored = records(out)
    result = run(cluster, source, [of_length(n, 2) for n in (1, 2, 3)])
    assert "1 answered, 0 failed, 2 done earlier" in result.stderr
    assert [r["response"] for r in records(out)[:2]] == [r["response"] for r in stored[:2]]
    run(cluster, source, [of_length(1, 4)])
    assert answer_lengths(out) == [("r1", 4), ("r2", 2), ("r3", 2)]


def test_a_byte_that_is_not_utf_8_fails_only_its_line(cluster, tmp_path):
    joined = [
        line(1).encode(),
        line(2).encode().replace(b"Go", b"\xe9"),
        line(3).encode("utf-8-sig"),
    ]
    (source := tmp_path / "in").write_bytes(b"\n".join(joined))
    result = triptych("batch", source, tmp_path / "out", "--address", cluster.address)
    assert "2 answered, 1 failed" in result.stderr and f"{source}:2:" in result.stderr
