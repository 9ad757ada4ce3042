import heapq

import pytest

from support.simulation import peer
from triptych.services.gateway.routing.policy import TRANSFER_COST, assign_units, pick_lm


def encode(speeds, units):
    """Returns each unit's finishing time, and how many units each encoder did."""
    encoders = [peer(unit_seconds=seconds) for seconds in speeds]
    queue, in_hand, finished, done, now = list(range(units)), [], {}, [0] * len(speeds), 0.0
    while queue or in_hand:
        for encoder, place in assign_units(encoders, len(queue)):
            encoder.free_at = max(encoder.free_at, now) + encoder.unit_seconds
            finished[queue.pop(place)] = encoder.free_at
            heapq.heappush(in_hand, (encoder.free_at, encoders.index(encoder)))
        now, index = heapq.heappop(in_hand)
        encoders[index].units -= 1
        done[index] += 1
    return [finished[unit] for unit in range(units)], done


@pytest.mark.parametrize(
    ("speeds", "units", "shares"),
    [((1, 1), 12, [6, 6]), ((1, 20), 13, [13, 0]), ((1, 5), 13, [11, 2]), ((1, 20), 210, [201, 9])],
)
async def test_encoders_get_work_by_their_speed(speeds, units, shares):
    assert encode(speeds, units)[1] == pytest.approx(shares, abs=units // 100)


@pytest.mark.parametrize("slow", [1.5, 3, 7, 20])
async def test_a_slow_encoder_never_holds_up_a_unit(slow):
    alone, helped = encode([1], 60)[0], encode([1, slow], 60)[0]
    assert all(with_help <= without for with_help, without in zip(helped, alone, strict=True))
    assert max(helped) < max(alone)


async def test_other_gateways_work_counts():
    busy, idle = peer(unit_seconds=1, units_pending=3), peer(unit_seconds=1.5)
    assert list(assign_units([busy, idle], 1)) == [(idle, 0)]
    busy, idle = peer("lm", requests_running=5), peer("lm")
    assert pick_lm([busy, idle], [b"key"], 1) is idle


async def test_like_replicas_fill_their_kv_alike():
    """Long and short prompts take turns, so counting streams alone gives one all the long ones."""
    peers = [peer("decode", kv_blocks=1024), peer("decode", kv_blocks=1024)]
    for number, blocks in enumerate([120, 4] * 11):
        chosen = pick_lm(peers, [b"%d %d" % (number, n) for n in range(blocks)], TRANSFER_COST)
        chosen.streams += 1
        chosen.kv_blocks += blocks
    assert abs(peers[0].kv_blocks - peers[1].kv_blocks) <= 120


async def test_a_prompt_goes_where_it_fits():
    small = peer("lm", kv_blocks=100, kv_blocks_used=50)
    large = peer("lm", kv_blocks=1000, kv_blocks_used=500, requests_running=9)
    hashes = [bytes([n]) for n in range(60)]
    assert [pick_lm([small, large], hashes[:n], 1) for n in (10, 60)] == [small, large]
    small.remember_prefix(hashes[:40])
    assert pick_lm([small, large], hashes, 1) is small
