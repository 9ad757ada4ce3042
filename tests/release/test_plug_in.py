"""An EC plug-in that was written for the release, in a running cluster."""

from support.processes import port_flags, triptych

from .checkpoint import picture
from .facts import pinned
from .processes import environment

GREEDY = {"temperature": 0, "max_tokens": 8}


def test_the_cluster_keeps_its_embeddings_in_the_plug_in_under_the_released_hashes(
    configured, shelf
):
    [handle] = configured.client.encode([picture()])
    reply = configured.client.generate([handle, "What?"], **GREEDY)
    assert (reply.usage.media_units, reply.usage.encoded_units) == (3, 0)
    hashes = [line.split()[1] for line in pinned("mm-hashes.txt") if line.startswith("plain ")]
    expected = {f"{call} {mm_hash}" for call in ("has", "push", "pull") for mm_hash in hashes}
    assert len(expected) == 9 and expected <= set((shelf / "calls").read_text().splitlines())


def test_a_push_that_raises_ec_error_does_not_fail_the_request(configured, shelf):
    def ask(salt):
        return configured.client.generate([picture(), "What?"], cache_salt=salt, **GREEDY).choices

    expected = ask("room")
    (shelf / "full").touch()
    try:
        assert ask("no room") == expected
    finally:
        (shelf / "full").unlink()


def test_ec_error_from_the_entry_point_ends_the_start_with_its_message(model, plug_in_path):
    variables = environment(PYTHONPATH=plug_in_path)
    result = triptych(
        "serve", model, "--no-ray", *port_flags(), "--ec", "shelf://nowhere", env=variables
    )
    assert result.returncode == 1
    assert "a shelf needs a folder" in result.stderr and "Traceback" not in result.stderr
