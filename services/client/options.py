"""The keyword options that the client's methods take."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from triptych.protos.v1 import inference_pb2 as api


class CommonOptions(TypedDict, total=False):
    """The options of every call. protos/v1/inference.proto describes each option."""

    model: str
    priority: int
    background: bool
    cache_salt: str


class EncodeOptions(CommonOptions, total=False):
    """The options of `encode`."""

    media_options: Mapping[str, float | str]


class EmbedOptions(EncodeOptions, total=False):
    """The options of `embed` and `embed_pages`."""

    dimensions: int
    prompt_name: str
    truncate_tokens: int
    add_generation_prompt: bool
    continue_final_message: bool
    add_special_tokens: bool


class ScoreOptions(EncodeOptions, total=False):
    """The options of `score`."""

    truncate_tokens: int
    max_tokens_per_doc: int
    instruction: str
    use_activation: bool


class RerankOptions(ScoreOptions, total=False):
    """The options of `rerank`."""

    top_n: int


class SpeechOptions(CommonOptions, total=False):
    """The options of `transcribe`."""

    language: str
    translate: bool
    timestamps: bool
    word_timestamps: bool
    prompt: str
    temperature: float
    seed: int


class Options(EncodeOptions, total=False):
    """The options of `generate` and `stream`."""

    chat_template_kwargs: Mapping[str, object]
    json_schema: Mapping[str, object]
    regex: str
    grammar: str
    choice: Sequence[str]
    tools: Sequence[Mapping[str, Any]]  # Each has a name, and perhaps more of Tool's fields.
    tool_choice: Literal["auto", "none", "required"] | api.ToolChoice
    n: int
    max_tokens: int
    fit_max_tokens: bool
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    repetition_detection: Mapping[str, int]  # It has RepetitionDetection's fields.
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: int
    return_prompt: bool
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    no_repeat_ngram_size: int
    ngram_size: int
    window_size: int
    whitelist_token_ids: Sequence[int]
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    add_generation_prompt: bool
    continue_final_message: bool
    add_special_tokens: bool
    parse_special_tokens: bool
    truncate_prompt_tokens: int
    reasoning_effort: str
    request_id: str
    prediction: str
