"""A file's way: decoded once on an encoder, and its embedding read from there."""

import asyncio
import threading
from collections import Counter

import pytest

from support import tiny
from support.cluster import eventually, local_cluster, paused, question, tokens_of
from support.documents import pdf, text_at
from support.tiny import picture
from triptych.connectors.ec import chunks
from triptych.connectors.transports.interface import TransportError
from triptych.runners.execution.encoder_runner import EncoderRunner
from triptych.services.encoder.decoder import FileDecoder
from triptych.services.encoder.held_units import HeldUnits


@pytest.fixture
def decoded(monkeypatch):
    """Counts how often each page of any file is decoded, by the page's index."""
    counts = Counter()

    def decode(self, file, pages, real=FileDecoder._decode):
        done = real(self, file, pages)
        counts.update(index for index, _ in pages[: len(done)])
        return done

    monkeypatch.setattr(FileDecoder, "_decode", decode)
    return counts


@pytest.fixture
def two_encoders(vision_model, monkeypatch):
    monkeypatch.setattr(EncoderRunner, "measure", lambda _: 1.0)  # So that none seems too slow.
    monkeypatch.setattr(chunks, "MIN_TRANSPORT_BYTES", 1)
    with local_cluster(vision_model, encoders=2) as cluster:
        yield cluster
        eventually(lambda: not any(service._units.bytes for service in encoders_of(cluster)))


def encoders_of(cluster):
    replicas = cluster.launcher.replicas
    return [replica.services[0] for replica in replicas if replica.status().role == "encoder"]


def payloads(replica):
    return {transfer.payload for transfer in replica.status().transfers}


def document(pages, word):
    return pdf(*(text_at(9, 30, 30, f"{word} {number}") for number in range(pages)))


def assert_answers(response, reference, image):
    assert tokens_of(response) == reference.greedy([("user", [image])], 12)[1]


def test_a_file_is_decoded_once_however_many_ask(cluster, decoded):
    requests = [question(f"Opening {n}", document(12, "Once"), low=True) for n in range(4)]
    cluster.together(requests[:3])
    assert cluster.generate(requests[3]).usage.encoded_units == 0
    assert decoded == dict.fromkeys(range(12), 1)


def test_a_documents_first_page_is_encoded_before_its_last_is_decoded(cluster, monkeypatch):
    released = threading.Event()

    def decode(self, file, pages, real=FileDecoder._decode):
        assert pages[0][0] == 0 or released.wait(60)
        return real(self, file, pages)

    monkeypatch.setattr(FileDecoder, "_decode", decode)
    before, reused = cluster.metric("encoded_units_total"), cluster.metric("reused_units_total")
    call = cluster.generate.future(question(document(3, "Early"), low=True))
    eventually(lambda: cluster.metric("encoded_units_total") > before)
    released.set()
    assert call.result().usage.encoded_units == 3
    assert cluster.metric("reused_units_total") == reused


def test_a_known_file_is_decoded_again_only_if_its_embeddings_are_gone(vision_model, decoded):
    with local_cluster(vision_model, encoder_cache_tokens=tiny.UNIT_TOKENS) as cluster:
        cluster.generate(question("One", picture(140)))
        cluster.service("store").entries.use = lambda _: None
        assert cluster.generate(question("One", picture(140))).usage.encoded_units == 0
        assert decoded[0] == 1
        assert cluster.generate(question("Another", picture(140))).usage.encoded_units >= 6
        assert decoded[0] == 2


def test_units_and_embeddings_move_by_the_transports(two_encoders, reference, decoded):
    cluster = two_encoders
    cluster.service("store").entries.use = lambda _: None
    assert_answers(cluster.generate(question(picture(141))), reference, picture(141))
    assert (decoded[0], cluster.metric("direct_units_total")) == (1, 0)
    assert payloads(cluster.replica("lm")) == {"embedding"}
    assert [payloads(r) for r in cluster.launcher.replicas].count({"unit"}) == 1
    eventually(lambda: len(cluster.service("store").entries) == 7)


def test_encoders_that_cannot_reach_each_other_each_decode(two_encoders, reference, decoded):
    async def fail(*_):
        raise TransportError("no route")

    for service in encoders_of(two_encoders):
        service._units._transports.read = fail
    assert_answers(two_encoders.generate(question(picture(142))), reference, picture(142))
    assert decoded[0] <= 2


def test_an_encoder_in_the_lms_own_process_hands_over_its_tensor(vision_model):
    with local_cluster(vision_model, "epd") as cluster:
        encoder, lm = cluster.replica("lm").services
        made, encode = [], encoder.runner.encode
        encoder.runner.encode = lambda *units: made.extend(own := encode(*units)) or own
        cluster.generate(question(picture(143), low=True))
        [cached] = lm.scheduler.cache.encoder_cache.embeddings.values()
        assert cached.data_ptr() == made[0].data_ptr()


def kill_at(cluster, service):
    replica = next(r for r in cluster.launcher.replicas if service in r.services)
    threading.Thread(target=cluster.kill, args=[replica.status().id]).start()
    eventually(lambda: replica.status().state != "ready")


def test_an_encoder_that_dies_while_it_decodes_costs_no_token(two_encoders, reference, monkeypatch):
    reached, released = [], threading.Event()

    def decode(self, file, pages, real=FileDecoder._decode):
        reached.append(self)
        assert len(reached) > 1 or released.wait(60)
        return real(self, file, pages)

    monkeypatch.setattr(FileDecoder, "_decode", decode)
    call = two_encoders.generate.future(question(picture(144)))
    [first] = eventually(lambda: reached[:1])
    kill_at(two_encoders, next(s for s in encoders_of(two_encoders) if s._decoder is first))
    assert_answers(call.result(), reference, picture(144))
    released.set()


def test_an_encoder_that_dies_with_the_units_costs_no_token(two_encoders, reference, decoded):
    with paused(two_encoders.service("lm").scheduler, "add") as entered:
        call = two_encoders.generate.future(question(picture(145)))
        assert entered.wait(60)
        [holder] = (service for service in encoders_of(two_encoders) if service._units.bytes)
        kill_at(two_encoders, holder)
        eventually(lambda: not holder._units.bytes)
    assert_answers(call.result(), reference, picture(145))
    assert decoded[0] == 2


def test_an_encoder_that_dies_while_it_is_read_costs_no_token(two_encoders, reference):
    cluster, killed = two_encoders, []
    cluster.service("store").entries.use = lambda _: None
    transports = cluster.replica("lm").transports

    async def read(offer, target, regions, payload, real=transports.read):
        await real(offer, target, regions, payload)
        if not killed:  # The pages are reused, as they might be once their encoder has let go.
            replicas = cluster.launcher.replicas
            killed.append(next(r for r in replicas if r.status().address == offer.address))
            await killed[0].stop(drain=False)
            await asyncio.sleep(0.2)
            target.host[regions[0].target + 256 :][:256] = 0x7F

    transports.read = read
    assert_answers(cluster.generate(question(picture(146))), reference, picture(146))
    assert cluster.metric("direct_units_total") >= 1


def test_a_unit_that_has_been_dropped_is_never_read_as_another(cluster):
    units = HeldUnits(cluster.replica("encoder").transports)
    [first, second] = tiny.units(cluster.service("encoder")._decoder._processor, picture(1))[:2]
    with units.holding() as holding:
        offset = units.add(holding, first)
    with units.holding() as holding, pytest.raises(TransportError, match="no longer held"):
        units.add(holding, second)
        units.read(offset, 1)


def test_stages_tell_waiting_from_working(cluster):
    with paused(cluster.service("encoder").runner, "encode") as entered:
        call = cluster.generate.future(question(picture(147), low=True))
        assert entered.wait(60)
    stages = {stage.name: stage for stage in call.result().stages}
    assert set(stages) == {"prepare", "read", "encode", "prefill", "transfer", "decode"}
    assert all(0 < s.working_seconds <= s.duration_seconds for s in stages.values())
    for waiting, other in (("prefill", "encode"), ("prepare", "read")):
        waited = stages[waiting].duration_seconds - stages[waiting].working_seconds
        assert waited >= stages[other].working_seconds
