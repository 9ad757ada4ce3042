"""Requests and tokens, to and from the LM protocol's messages."""

from dataclasses import fields

from triptych.protos.internal import lm_pb2
from triptych.runners.interface.request import MediaItem, SampledToken, Unit
from triptych.runners.interface.sampling import SamplingParams

# A replica sends no frame while its gateway has yet to handle this many tokens. So a gateway that
# falls behind gets several steps in a frame, and catches up by writing several tokens at a time.
WINDOW_TOKENS = 256

_SAMPLING_FIELDS = [field.name for field in fields(SamplingParams)]
_SEQUENCE_FIELDS = ("bad_token_sequences", "bad_openings")


def item_message(item: MediaItem) -> lm_pb2.PromptItem:
    units = [lm_pb2.PromptUnit(**vars(unit)) for unit in item.units]
    return lm_pb2.PromptItem(units=units, layout=item.layout)


def read_item(item: lm_pb2.PromptItem) -> MediaItem:
    units = tuple(Unit(u.mm_hash, u.start, u.end, u.rows, u.bidirectional) for u in item.units)
    return MediaItem(units, tuple(item.layout))


def sampling_params_message(params: SamplingParams) -> lm_pb2.SamplingParams:
    values = dict(vars(params))
    for name in _SEQUENCE_FIELDS:
        values[name] = [{"ids": ids} for ids in values[name]]
    return lm_pb2.SamplingParams(**values)


def read_sampling_params(params: lm_pb2.SamplingParams) -> SamplingParams:
    values = {name: getattr(params, name) for name in _SAMPLING_FIELDS}
    for name in ("top_logprobs", "prompt_logprobs", "scored_token_id"):
        values[name] = values[name] if params.HasField(name) else None
    values["logit_bias"] = dict(params.logit_bias)
    values["banned_token_ids"] = tuple(params.banned_token_ids)
    values["allowed_token_ids"] = tuple(params.allowed_token_ids)
    for name in _SEQUENCE_FIELDS:
        values[name] = [tuple(each.ids) for each in values[name]]
    return SamplingParams(**values)


def token_message(token: SampledToken) -> lm_pb2.SampledToken:
    return lm_pb2.SampledToken(
        id=token.id,
        logprob=token.logprob,
        top_ids=token.top_ids,
        top_logprobs=token.top_logprobs,
        rank=token.rank,
    )
