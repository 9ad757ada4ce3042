"""Joins a stream's pieces, so that it can be compared with a whole answer."""

from triptych.protos.v1 import inference_pb2 as api

# The rest of a usage varies with the caches and the load.
EXACT_USAGE = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "media_units")


def joined(pieces):
    """The choices and the usage. Tool calls lose their random ids, which must each come once."""
    assert len({piece.request_id for piece in pieces}) == 1
    assert [piece.HasField("usage") for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    choices = {}
    for delta in (choice for piece in pieces for choice in piece.choices):
        _append(choices.setdefault(delta.index, api.Choice()), delta)
    usage = {name: getattr(pieces[-1].usage, name) for name in EXACT_USAGE}
    return [choices[index] for index in sorted(choices)], usage


def _append(choice, delta):
    assert not choice.finish_reason
    text, reasoning = choice.text + delta.text, choice.reasoning + delta.reasoning
    rest = api.Choice()
    rest.CopyFrom(delta)
    del rest.tool_calls[:]
    choice.MergeFrom(rest)
    choice.text, choice.reasoning = text, reasoning
    for call in delta.tool_calls:
        begins = call.index == len(choice.tool_calls)
        assert bool(call.id) == bool(call.name) == begins
        if begins:
            choice.tool_calls.add(index=call.index, name=call.name)
        choice.tool_calls[call.index].arguments += call.arguments
