"""Requests and tokens, to and from the LM protocol's messages."""

from dataclasses import asdict, fields

from triptych.protos.internal import lm_pb2
from triptych.runners.request import Draw, Item, Sampled, Unit


def item_message(item: Item) -> lm_pb2.PromptItem:
    units = [lm_pb2.PromptUnit(**vars(unit)) for unit in item.units]
    return lm_pb2.PromptItem(units=units, layout=item.layout)


def read_item(item: lm_pb2.PromptItem) -> Item:
    units = tuple(Unit(u.mm_hash, u.start, u.end, u.rows) for u in item.units)
    return Item(units, tuple(item.layout))


def draw_message(draw: Draw) -> lm_pb2.Draw:
    return lm_pb2.Draw(**asdict(draw))


def read_draw(draw: lm_pb2.Draw) -> Draw:
    values = {field.name: getattr(draw, field.name) for field in fields(Draw)}
    values["top_logprobs"] = draw.top_logprobs if draw.HasField("top_logprobs") else None
    values |= {"logit_bias": dict(draw.logit_bias), "barred_tokens": tuple(draw.barred_tokens)}
    return Draw(**values)


def token_message(token: Sampled) -> lm_pb2.SampledToken:
    return lm_pb2.SampledToken(
        id=token.id, logprob=token.logprob, top_ids=token.top_ids, top_logprobs=token.top_logprobs
    )
