import json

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
