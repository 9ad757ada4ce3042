"""What was measured of one model on one type of node, and its file."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import Precision
from triptych.services.config.declaration import Amount, Count, Seconds
from triptych.services.config.topology import Device
from triptych.services.planning.costs import EncoderCosts, LmCosts
from triptych.services.runtime.step_times import StepSample

VERSION: Final = 1
NODE_NAME = r"^[a-z]([a-z0-9.-]{0,61}[a-z0-9])?$"  # It must do as the value of a label.

Size = Annotated[float, Field(ge=0, le=1e18)]
StepSeconds = Annotated[float, Field(gt=0, le=1e6)]
Share = Annotated[float, Field(gt=0, le=1)]


class Measured(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class LmProfile(Measured):
    # Each is [size, seconds, count]. A size is the step's rows, its sampled rows, and the KV
    # positions that its decodes and its prefill read.
    steps: Annotated[
        list[tuple[tuple[Size, Size, Size, Size], StepSeconds, Count]], Field(min_length=1)
    ]
    kv_blocks: Annotated[int, Field(ge=1, le=1 << 26)]
    max_sequences: Count
    prefill_tokens: Count
    prefill_tokens_beside_decodes: Count
    context_length: Count
    kv_token_bytes: Seconds = 0  # 0 if the device cannot hand KV over.

    @cached_property
    def costs(self) -> LmCosts:
        return LmCosts.fit(
            [StepSample(*step) for step in self.steps],
            self.kv_blocks,
            self.max_sequences,
            self.prefill_tokens,
            self.prefill_tokens_beside_decodes,
        )

    @property
    def most_decodes(self) -> float:
        return max(sampled for (_, sampled, _, _), _, _ in self.steps)

    @property
    def longest_context(self) -> float:
        return max(keys / max(1, sampled) for (_, sampled, keys, _), _, _ in self.steps)


class EncoderProfile(Measured):
    # A size is the step's units, its embedding rows, and the sum of each unit's rows squared. Its
    # time includes decoding files: added on a CPU, and only if longer beside an accelerator.
    steps: Annotated[
        list[tuple[tuple[Amount, Amount, Size], StepSeconds, Count]], Field(min_length=1)
    ]
    batch_units: Count

    @cached_property
    def costs(self) -> EncoderCosts:
        return EncoderCosts.fit([StepSample(*step) for step in self.steps], self.batch_units)

    @property
    def most_rows(self) -> float:
        return max(rows / units for (units, rows, _), _, _ in self.steps)


class SampleFile(Measured):
    """What one picture, or recording, becomes."""

    units: Count
    rows: Count  # In the embeddings of all its units.
    tokens: Count  # In the prompt.
    prepare_seconds: Seconds  # From the client's first byte until an encoder starts.


class Profile(Measured):
    """The measured steps of each role. A profile's file is this, as JSON."""

    version: Literal[1]
    name: Annotated[str, Field(pattern=NODE_NAME)]
    model: str
    precision: Precision
    device: Device
    tensor_parallel: Annotated[int, Field(ge=1, le=64)]
    threads: Count
    memory_mb: Count  # A replica's host memory, without KV.
    request_seconds: Seconds  # What a request for one token takes beyond its steps.
    lm: LmProfile
    encoder: EncoderProfile | None = None
    files: dict[Literal["low", "high"], SampleFile] = {}  # By detail.
    # The share of its own speed that an encoder, and an LM, keeps while both use one device.
    sharing: tuple[Share, Share] = (0.5, 0.5)


class EstimatedProfile(Profile):
    """A profile whose steps were calculated from a GPU's data sheet. It is never saved."""


def read_profile(path: Path) -> Profile:
    try:
        return Profile.model_validate_json(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not a profile: it is not UTF-8 text") from None
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",) and first["type"] != "missing":
            cause = f"this release reads profiles of version {VERSION}, not {first['input']!r:.40}"
            raise SetupError(f"{path}: {cause}") from None
        key = ".".join(map(str, first["loc"]))
        cause = f"{key and key + ': '}{first['msg']}"
        raise SetupError(f"{path} is not a profile of `triptych plan`: {cause}") from None
