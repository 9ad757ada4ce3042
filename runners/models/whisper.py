"""Whisper: the decoder attends to one window of sound, and its prompt says what to write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from triptych.runners.checkpoint import Checkpoint
from triptych.runners.errors import SetupError
from triptych.runners.layers.decoder_config import DecoderConfig
from triptych.runners.media import Encoding, Tower
from triptych.runners.models import processing
from triptych.runners.models.family import Generator, Task

if TYPE_CHECKING:
    from triptych.runners.layers.decoder import Sublayer
    from triptych.runners.layers.model_state import ModelState
    from triptych.runners.weights import Weights

FEATURES = {"sampling_rate": 16_000, "chunk_length": 30, "n_fft": 400, "hop_length": 160}
TIMESTAMP_SECONDS = 0.02


class Windows(Encoding):
    """A unit is up to a window of mono samples, as little-endian int16."""

    version, prefixes = "whisper 1", ("model.encoder.",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        saved = processing.saved_options(
            checkpoint, "feature_extractor", "preprocessor_config.json"
        )
        self._features = {key: saved.get(key, default) for key, default in FEATURES.items()}
        self.rate: int = self._features["sampling_rate"]
        self.samples: int = self.rate * self._features["chunk_length"]
        self.rows: int = self._config["max_source_positions"]
        self.usual_shape = (self.samples, 2)

    def patches(self, shape: tuple[int, ...]) -> int:
        return self.rows * (shape[1:] == (2,) and 0 < shape[0] <= self.samples)

    def load_tower(self, weights: Weights) -> Tower:
        from triptych.runners.towers.whisper import SoundTower

        return SoundTower(self._config, self._features, weights.at("model.encoder"))


class Script:
    """The special tokens, and the rules that they put on what may follow."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config: dict[str, Any] = checkpoint.config | checkpoint.read_json("generation_config.json")
        if "no_timestamps_token_id" not in config:
            raise SetupError("this Whisper's generation_config.json has no no_timestamps_token_id")
        self.start, [self.end] = config["decoder_start_token_id"], checkpoint.end_tokens()
        self.languages = {name[2:-2]: id_ for name, id_ in config.get("lang_to_id", {}).items()}
        self._tasks, self._previous = config.get("task_to_id", {}), config.get("prev_sot_token_id")
        self._untimed: int = config["no_timestamps_token_id"]
        self.first_timestamp = self._untimed + 1
        self._never, self._not_first = (
            config.get(key) or [] for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._latest_start = config.get("max_initial_timestamp_index")

    def prompt(self, language: str, translate: bool, timed: bool, earlier: list[int]) -> list[int]:
        """A prompt of `start` alone asks for the language."""
        tokens = [self._previous, *earlier] if earlier and self._previous else []
        tokens.append(self.start)
        if self.languages:
            tokens += [
                self.languages[language],
                self._tasks["translate" if translate else "transcribe"],
            ]
        return tokens if timed else [*tokens, self._untimed]

    def __call__(
        self, scores: NDArray[np.float32], history: Sequence[int], start: int
    ) -> NDArray[np.float32]:
        if self.languages and history[-1] == self.start:
            known, ids = np.full_like(scores, -np.inf), list(self.languages.values())
            known[ids] = scores[ids]
            return known
        scores = scores.copy()
        scores[self._never + self._not_first * (len(history) == start)] = -np.inf
        if history[start - 1] != self._untimed:
            self._time(scores, history[start:])
        return scores

    def _time(self, scores: NDArray[np.float32], answer: Sequence[int]) -> None:
        """A segment is a timestamp, text and a timestamp, and time does not go back."""
        first = self.first_timestamp
        stamps = [token for token in answer if token >= first]
        stamped = bool(answer) and answer[-1] >= first
        closed = stamped and len(answer) > 1 and answer[-2] < first
        scores[self._untimed] = -np.inf
        if not answer:
            scores[:first] = -np.inf
            if self._latest_start is not None:
                scores[first + self._latest_start + 1 :] = -np.inf
        elif stamps:
            scores[first : stamps[-1] + (not closed)] = -np.inf
            if stamped:
                scores[slice(self.end) if closed else slice(first, None)] = -np.inf
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf


class Whisper(Generator):
    tasks = (Task.TRANSCRIPTION, Task.REALTIME)
    renames = ((r"^model\.decoder\.layer_norm\.", "model.decoder.norm."), ("^proj_out", "lm_head"))

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.windows, self.script = Windows(checkpoint), Script(checkpoint)
        self.rules = self.script

    @property
    def encoding(self) -> Encoding:
        return self.windows

    def read_decoder_config(self) -> DecoderConfig:
        c = self.checkpoint.config
        if c.get("scale_embedding"):
            raise SetupError("a Whisper with scale_embedding is not supported")
        like_llama = {
            "hidden_size": c["d_model"],
            "intermediate_size": c["decoder_ffn_dim"],
            "num_hidden_layers": c["decoder_layers"],
            "num_attention_heads": c["decoder_attention_heads"],
            "vocab_size": c["vocab_size"],
            "max_position_embeddings": c["max_target_positions"],
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0,
            "activation": c.get("activation_function", "gelu"),
        }
        return DecoderConfig.read(like_llama, "model.decoder")

    def load_layer(self, index: int, weights: Weights) -> list[Sublayer]:
        from triptych.runners.layers.whisper import whisper_layer

        return whisper_layer(self.decoder, weights)

    def model_state(self, weights: Weights) -> ModelState:
        from triptych.runners.layers.whisper import WhisperState

        return WhisperState(self.decoder, weights)
