import asyncio
import contextlib
import subprocess
import sys

import pytest
from PIL import Image

import triptych
from support.cluster import chat, local_cluster, paused, tokens_of
from support.processes import free_ports
from support.tiny import picture, to_bytes
from triptych import AsyncClient, Client, image, message

GREEDY = {"temperature": 0, "max_tokens": 12}


def test_it_imports_neither_torch_nor_ray():
    code = "import sys; from triptych import *; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_every_form_of_a_picture_gives_one_answer(cluster, tmp_path, mode):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    (path := tmp_path / "a.jpg").write_bytes(
        to_bytes(picture(5).convert(mode), "JPEG", exif=sideways)
    )
    expected = tokens_of(cluster.generate(chat([("user", [path.read_bytes(), "What?"])])))
    with Client(cluster.address) as client, Image.open(path) as opened:
        for form in (path, path.read_bytes(), opened, image(str(path))):
            assert tokens_of(client.generate([form, "What?"], **GREEDY)) == expected


async def test_both_clients_stream_a_conversation(cluster):
    turns = [("system", ["Be brief."]), ("user", [picture(5), "What?"])]
    expected = tokens_of(cluster.generate(chat(turns)))
    prompt = [message(role, *parts) for role, parts in turns]
    with Client(cluster.address) as client:
        assert [
            t for piece in client.stream(prompt, **GREEDY) for t in tokens_of(piece)
        ] == expected
        assert client.model_info().name == "tiny"
    async with AsyncClient(cluster.address) as client:
        pieces = [piece async for piece in client.stream(prompt, **GREEDY)]
        assert [token for piece in pieces for token in tokens_of(piece)] == expected
        assert tokens_of(await client.generate(prompt, **GREEDY)) == expected
        async with contextlib.aclosing(client.stream("Go", ignore_eos=True)) as endless:
            await anext(endless)
        await asyncio.to_thread(cluster.assert_idle)


async def test_errors_are_typed(text_model, monkeypatch):
    with pytest.raises(triptych.UnavailableError):
        Client(f"127.0.0.1:{free_ports(1)[0]}").generate("Hi")
    monkeypatch.setenv("TRIPTYCH_API_KEY", "user")
    monkeypatch.setenv("TRIPTYCH_ADMIN_KEY", "boss")
    with local_cluster(text_model, limits={"requests": 1}) as cluster:
        async with AsyncClient(cluster.address) as client:
            with pytest.raises(triptych.InvalidRequestError) as raised:
                await client.generate("Hi", top_p=2)
            assert (raised.value.code, raised.value.field) == ("invalid_request", "top_p")
            with pytest.raises(TypeError, match="max_token"):
                await client.generate("Hi", max_token=2)
            with pytest.raises(triptych.AuthenticationError):
                list(Client(cluster.address, "wrong").stream("Hi"))
            with paused(cluster.service("lm").runner, "step") as entered:
                late = asyncio.create_task(client.generate("Hi", timeout=4))
                await asyncio.to_thread(entered.wait)
                with pytest.raises(triptych.OverloadedError) as full:
                    await client.generate("Hi")
                assert full.value.retry_after == 1
                with pytest.raises(triptych.DeadlineError):
                    await late


def test_sound_is_sent_as_video_is(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(b"RIFF")
    for kind in ("audio", "video"):
        part = getattr(triptych, kind)
        assert [getattr(part(x), kind).data for x in (path, str(path), b"RIFF")] == [b"RIFF"] * 3
        assert getattr(part("data:;base64,AA"), kind).url == "data:;base64,AA"
        assert part("triptych:abc").handle == "triptych:abc"
