import json

from triptych.services.gateway.api.http.json_answer import PIECE_BYTES, LazyList, json_pieces


def answer(as_list):
    rows = ({"é": as_list(range(row)), "none": None} for row in range(400))
    return {"rows": as_list(rows), "nested": [1, {"empty": as_list(())}], "end": {}}


def test_lazy_lists_give_the_same_json_in_bounded_pieces():
    pieces = list(json_pieces(answer(LazyList)))
    assert json.loads(b"".join(pieces)) == answer(list)
    assert len(pieces) > 3
    assert max(map(len, pieces)) < 1.1 * PIECE_BYTES


def test_an_answer_without_a_lazy_list_is_one_piece():
    assert len(list(json_pieces(answer(list)))) == 1
