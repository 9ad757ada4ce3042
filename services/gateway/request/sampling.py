"""A request's sampling options, with their defaults and ranges."""

import math
import secrets
from dataclasses import dataclass
from typing import Any

from triptych.protos.v1 import inference_pb2 as api
from triptych.runners.interface.sampling import SamplingParams
from triptych.services.gateway.request.errors import invalid

MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_NAMED_TOKENS = 4096
MAX_CHOICES = 128
MAX_BAD_WORDS = 256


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


def default_sampling(generation_config: dict[str, Any]) -> api.Sampling:
    """Reads a checkpoint's sampling defaults. Any that it lacks are as in OpenAI's API."""
    config = {key: value for key, value in generation_config.items() if value is not None}
    return api.Sampling(
        temperature=config.get("temperature", 1.0) if config.get("do_sample", True) else 0.0,
        top_k=config.get("top_k", 0),
        top_p=config.get("top_p", 1.0),
        min_p=config.get("min_p", 0.0),
        repetition_penalty=config.get("repetition_penalty", 1.0),
        max_tokens=config.get("max_new_tokens"),
    )


def read_sampling(
    given: api.Sampling, model: api.ModelInfo, returns_prompt: bool = False
) -> SamplingOptions:
    sampling = api.Sampling()
    sampling.CopyFrom(model.default_sampling)
    sampling.MergeFrom(given)
    _check_ranges(sampling, least_tokens=0 if returns_prompt else 1)
    _check_tokens(sampling, model.vocabulary_size)
    params = SamplingParams(
        sampling.temperature,
        max(0, sampling.top_k),
        sampling.top_p,
        sampling.seed if sampling.HasField("seed") else secrets.randbits(63),
        sampling.top_logprobs if sampling.logprobs else None,
        sampling.min_p,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        dict(sampling.logit_bias),
        seeded=sampling.HasField("seed"),
        allowed_token_ids=tuple(sampling.allowed_token_ids),
        prompt_logprobs=sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None,
    )
    return SamplingOptions(
        params,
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
    )


def _check_ranges(s: api.Sampling, least_tokens: int) -> None:
    most_tokens = s.max_tokens if s.HasField("max_tokens") else math.inf
    for field, valid, rule in (
        ("max_tokens", most_tokens >= least_tokens, f"at least {least_tokens}"),
        ("temperature", 0 <= s.temperature < math.inf, "a finite number, 0 or more"),
        ("top_k", s.top_k >= -1, "positive, or 0 or -1 for all tokens"),
        ("top_p", 0 < s.top_p <= 1, "above 0 and at most 1"),
        ("n", 1 <= s.n <= MAX_CHOICES or not s.HasField("n"), f"from 1 to {MAX_CHOICES}"),
        ("min_p", 0 <= s.min_p <= 1, "from 0 to 1"),
        ("presence_penalty", -2 <= s.presence_penalty <= 2, "from -2 to 2"),
        ("frequency_penalty", -2 <= s.frequency_penalty <= 2, "from -2 to 2"),
        ("repetition_penalty", 0.01 <= s.repetition_penalty <= 100, "from 0.01 to 100"),
        ("min_tokens", 0 <= s.min_tokens <= most_tokens, "from 0 to max_tokens"),
        ("top_logprobs", 0 <= s.top_logprobs <= MAX_TOP_LOGPROBS, f"0 to {MAX_TOP_LOGPROBS}"),
        ("top_logprobs", s.logprobs or not s.top_logprobs, "0 unless logprobs is true"),
        ("prompt_logprobs", 0 <= s.prompt_logprobs <= MAX_TOP_LOGPROBS, f"0 to {MAX_TOP_LOGPROBS}"),
    ):
        if not valid:
            raise invalid(field, f"must be {rule}, not {getattr(s, field)}")
    for field, texts, most in (
        ("stop", s.stop, MAX_STOPS),
        ("bad_words", s.bad_words, MAX_BAD_WORDS),
    ):
        if len(texts) > most:
            raise invalid(field, f"must have at most {most} strings, not {len(texts)}")
        if (longest := max(map(len, texts), default=0)) > MAX_STOP_LENGTH:
            raise invalid(field, f"must be at most {MAX_STOP_LENGTH} characters, not {longest}")


def _check_tokens(s: api.Sampling, vocab_size: int) -> None:
    for field in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        ids = getattr(s, field)
        most = vocab_size if field == "allowed_token_ids" else MAX_NAMED_TOKENS
        if len(ids) > most:
            raise invalid(field, f"must name at most {most} tokens, not {len(ids)}")
        if (largest := max(ids, default=0)) >= vocab_size:
            raise invalid(field, f"token ids must be below {vocab_size}, not {largest}")
    for bias in s.logit_bias.values():
        if not -100 <= bias <= 100:
            raise invalid("logit_bias", f"must be from -100 to 100, not {bias}")
