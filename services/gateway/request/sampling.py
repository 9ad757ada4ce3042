"""Validates a request's sampling options, and fills in the model's defaults."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.sampling import BOUNDS, POSITIVE_COUNT, Bounds, SamplingParams
from triptych.services.config.settings import SamplingDefaults
from triptych.services.gateway.request.errors import invalid
from triptych.services.lm_protocol.wire import sampling_values

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_NAMED_TOKENS = 4096
MAX_CHOICES = 128
MAX_BAD_WORDS = 256
NGRAM_SIZE_WINDOW = 100  # The window of vLLM's processor for DeepSeek-OCR, which reads ngram_size.
MAX_PATTERN_SIZE = 1024  # The gateway compares each token with so many earlier ones.

_TOKEN_ID_FIELDS = [
    name
    for name in api.Sampling.DESCRIPTOR.fields_by_name
    if name == "logit_bias" or name.endswith("_token_ids")
]


@dataclass(frozen=True)
class SamplingOptions:
    """A request's validated sampling parameters, stop conditions and number of choices."""

    sampling_params: SamplingParams
    max_tokens: int | None
    stops: tuple[str, ...]
    ignore_eos: bool
    min_tokens: int
    stop_token_ids: frozenset[int]
    choices: int
    bad_words: tuple[str, ...]
    skip_special_tokens: bool
    include_stop: bool
    repetition: api.RepetitionDetection | None


def default_sampling(generation_config: dict[str, Any]) -> api.Sampling:
    """Reads a checkpoint's sampling defaults. Any that it lacks are as in OpenAI's API.

    A resume token holds a digest of the result, so a new option must stay unset unless the
    checkpoint sets it.
    """
    config = {key: value for key, value in generation_config.items() if value is not None}
    return api.Sampling(
        temperature=config.get("temperature", 1.0) if config.get("do_sample", True) else 0.0,
        top_k=config.get("top_k", 0),
        top_p=config.get("top_p", 1.0),
        min_p=config.get("min_p", 0.0),
        repetition_penalty=config.get("repetition_penalty", 1.0),
        max_tokens=config.get("max_new_tokens"),
        no_repeat_ngram_size=config.get("no_repeat_ngram_size") or None,
    )


def configured_sampling(generation_config: dict[str, Any], own: SamplingDefaults) -> api.Sampling:
    """A model's defaults: its checkpoint's, under those of the config's `sampling`."""
    sampling = default_sampling(generation_config if own.from_checkpoint else {})
    sampling.MergeFrom(api.Sampling(**own.model_dump(exclude={"from_checkpoint"})))
    return sampling


def read_sampling(
    given: api.Sampling, model: api.ModelInfo, returns_prompt: bool = False
) -> SamplingOptions:
    sampling = api.Sampling()
    sampling.CopyFrom(model.default_sampling)
    sampling.MergeFrom(given)
    _check_texts("stop", sampling.stop, MAX_STOPS)
    _check_texts("bad_words", sampling.bad_words, MAX_BAD_WORDS)
    _check_named_tokens(sampling, model)
    _check_bounds(sampling, least_tokens=0 if returns_prompt else 1)
    values: dict[str, Any] = sampling_values(sampling) | {
        "top_k": max(0, sampling.top_k),
        "seed": sampling.seed if sampling.HasField("seed") else secrets.randbits(63),
        "seeded": sampling.HasField("seed"),
        "top_logprobs": sampling.top_logprobs if sampling.logprobs else None,
    }
    values |= _ngram_ban(given, model.default_sampling)
    return SamplingOptions(
        sampling_params=SamplingParams(**values),
        max_tokens=sampling.max_tokens if sampling.HasField("max_tokens") else None,
        stops=tuple(filter(None, sampling.stop)),
        ignore_eos=sampling.ignore_eos,
        min_tokens=sampling.min_tokens,
        stop_token_ids=frozenset(sampling.stop_token_ids),
        choices=sampling.n or 1,
        bad_words=tuple(sampling.bad_words),
        skip_special_tokens=sampling.skip_special_tokens
        or not sampling.HasField("skip_special_tokens"),
        include_stop=sampling.include_stop_str_in_output,
        repetition=_repetition_detection(sampling.repetition_detection),
    )


def _ngram_ban(given: api.Sampling, defaults: api.Sampling) -> dict[str, int]:
    """A request's ban counts only the answer's n-grams, like those that MinerU and DeepSeek-OCR add
    to vLLM. A checkpoint's counts the prompt's too, like transformers'."""
    if given.HasField("ngram_size"):
        if given.HasField("no_repeat_ngram_size"):
            raise invalid("ngram_size", "cannot be used with no_repeat_ngram_size")
        window = given.window_size or NGRAM_SIZE_WINDOW
        return {"no_repeat_ngram_size": given.ngram_size, "window_size": window}
    if defaults.no_repeat_ngram_size and not given.HasField("no_repeat_ngram_size"):
        return {"ngrams_include_prompt": True}
    return {}


def _repetition_detection(given: api.RepetitionDetection) -> api.RepetitionDetection | None:
    """Returns the validated option, or None if it is off."""
    bounds = {
        "max_pattern_size": Bounds(0, MAX_PATTERN_SIZE),
        "min_pattern_size": Bounds(0, given.max_pattern_size, "from 0 to max_pattern_size"),
    }
    if given.max_pattern_size:
        bounds["min_count"] = Bounds(2, math.inf, "at least 2")
    for name, allowed in bounds.items():
        value = getattr(given, name)
        if value not in allowed:
            raise invalid(f"repetition_detection.{name}", f"must be {allowed}, not {value}")
    return given if given.max_pattern_size else None


def _check_bounds(sampling: api.Sampling, least_tokens: int) -> None:
    most_tokens = sampling.max_tokens if sampling.HasField("max_tokens") else math.inf
    # The options that only the gateway reads have their bounds here.
    bounds = BOUNDS | {
        "max_tokens": Bounds(least_tokens, math.inf, f"at least {least_tokens}"),
        "min_tokens": Bounds(0, most_tokens, "from 0 to max_tokens"),
        "n": Bounds(1, MAX_CHOICES),
        "ngram_size": POSITIVE_COUNT,
    }
    for field, given in sampling.ListFields():
        if field.name in bounds:
            for value in given.values() if isinstance(given, Mapping) else [given]:
                if value not in bounds[field.name]:
                    raise invalid(field.name, f"must be {bounds[field.name]}, not {value}")
    if sampling.top_logprobs and not sampling.logprobs:
        cause = f"must be 0 unless logprobs is true, not {sampling.top_logprobs}"
        raise invalid("top_logprobs", cause)


def _check_texts(field: str, texts: Sequence[str], most: int) -> None:
    if len(texts) > most:
        raise invalid(field, f"must have at most {most} strings, not {len(texts)}")
    longest = max(map(len, texts), default=0)
    if longest > MAX_STOP_LENGTH:
        raise invalid(field, f"must be at most {MAX_STOP_LENGTH} characters, not {longest}")


def _check_named_tokens(sampling: api.Sampling, model: api.ModelInfo) -> None:
    for field in _TOKEN_ID_FIELDS:
        ids = getattr(sampling, field)
        most = model.vocabulary_size if field == "allowed_token_ids" else MAX_NAMED_TOKENS
        if len(ids) > most:
            raise invalid(field, f"must name at most {most} tokens, not {len(ids)}")
        check_token_ids(field, ids, model)


def check_token_ids(field: str, ids: Sequence[int], model: api.ModelInfo) -> None:
    if max(ids, default=0) >= model.vocabulary_size:
        raise invalid(field, f"token ids must be below {model.vocabulary_size}, not {max(ids)}")
