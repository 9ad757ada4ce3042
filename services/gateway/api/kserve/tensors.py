"""Translates requests and responses to and from the tensors of Triton's vLLM back end."""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from triptych.protos.internal import kserve_pb2 as kserve
from triptych.protos.v1 import inference_pb2 as api
from triptych.services.config.settings import Limits
from triptych.services.gateway.api.http.bodies import Int32, read_body
from triptych.services.gateway.api.openai.completions import FINISH_REASONS
from triptych.services.gateway.api.openai.request import CompletionBody
from triptych.services.gateway.request.complexity import check_json
from triptych.services.gateway.request.errors import invalid

OPTIONAL_OUTPUTS = {
    "finish_reason": "BYTES",
    "cumulative_logprob": "FP32",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
OUTPUTS = {"text_output": "BYTES"} | OPTIONAL_OUTPUTS
STRINGS = ("text_input", "image", "sampling_parameters")
FLAGS = ("stream", "exclude_input_in_output", *(f"return_{name}" for name in OPTIONAL_OUTPUTS))
INPUTS = dict.fromkeys(STRINGS, "BYTES") | dict.fromkeys(FLAGS, "BOOL")
EMPTY_FINAL = "triton_enable_empty_final_response"
FINAL = "triton_final_response"


class Parameters(CompletionBody):
    """The options in a request's `sampling_parameters` tensor, or else in its parameters."""

    max_tokens: Int32 | None = 16
    lora_name: str = ""
    parse_special_tokens: bool | None = None
    # No output tensor could carry these.
    prompt_logprobs: None = None
    return_token_ids: Literal[False] = False


class InferExchange:
    """Converts one KServe request to a GenerateRequest, and its output to KServe responses."""

    def __init__(self, message: kserve.InferRequest, limits: Limits) -> None:
        self._id = message.id
        inputs = _read_inputs(message, limits)
        if len(inputs.get("text_input", ())) != 1:
            raise invalid("text_input", "must be one string")
        flags = {name: any(values) for name, values in inputs.items() if name in FLAGS}
        self.streams = flags.get("stream", False)
        echoes = not flags.get("exclude_input_in_output", self.streams)
        if echoes and self.streams:
            raise invalid("exclude_input_in_output", "must be true when streaming")
        for name in {output.name for output in message.outputs} - OUTPUTS.keys():
            raise invalid(name[:80], "is not an output")
        self._outputs = [x for x in OUTPUTS if flags.get(f"return_{x}", x == "text_output")]

        given = {key: _value_of(parameter) for key, parameter in message.parameters.items()}
        self._ends_empty = given.pop(EMPTY_FINAL, False)
        text = next(iter(inputs.get("sampling_parameters", ())), json.dumps(given).encode())
        check_json(text, limits)
        parameters = read_body(Parameters, text)
        self.model = message.model_name
        self.request = parameters.to_request()
        self.request.model = parameters.lora_name or message.model_name
        if parameters.parse_special_tokens is not None:
            self.request.parse_special_tokens = parameters.parse_special_tokens
        self.request.sampling.logprobs = "cumulative_logprob" in self._outputs
        prompt = self._write_prompt(inputs)
        self._echo = prompt if echoes else ""
        self._logprobs: dict[int, float] = {}  # The cumulative logprob of each choice.
        self._reasons: dict[int, str] = {}

    def _write_prompt(self, inputs: dict[str, list[Any]]) -> str:
        """Sets the prompt and its files, and returns its text."""
        try:
            text: str = inputs["text_input"][0].decode()
            urls = [f"data:;base64,{image.decode()}" for image in inputs.get("image", ())]
        except UnicodeDecodeError:
            raise invalid("", "text_input must be UTF-8, and image must be base64") from None
        images = [api.Part(image=api.Image(url=url)) for url in urls]
        if images and not text:  # A prompt cannot be empty, but a message of pictures can.
            self.request.messages.add(role="user", content=images)
        else:
            self.request.prompt.text = text
            self.request.prompt_files.extend(images)
        return text

    def responses(self, delta: api.GenerateResponse, prompt: int) -> Iterator[kserve.InferResponse]:
        """Yields the responses for new output. Each tensor has a value for each choice."""
        updated = {choice.index: choice for choice in delta.choices}
        choices = [updated.get(i, api.Choice(index=i)) for i in range(self.request.sampling.n or 1)]
        for choice in updated.values():
            logprob = sum(token.chosen.logprob for token in choice.logprobs)
            self._logprobs[choice.index] = self._logprobs.get(choice.index, 0) + logprob
            self._reasons[choice.index] = str(FINISH_REASONS.get(choice.finish_reason))
        values: dict[str, Sequence[Any]] = {
            "text_output": [self._echo + choice.reasoning + choice.text for choice in choices],
            "finish_reason": [self._reasons.get(choice.index, "None") for choice in choices],
            "cumulative_logprob": [self._logprobs.get(choice.index, 0) for choice in choices],
            "num_input_tokens": [prompt],
            "num_output_tokens": [len(choice.token_ids) for choice in choices],
        }
        last = delta.HasField("usage")
        response = self._response(final=last and not self._ends_empty)
        for name in self._outputs:
            response.outputs.add(name=name, datatype=OUTPUTS[name], shape=[len(values[name])])
            response.raw_outputs.append(b"".join(_pack(OUTPUTS[name], x) for x in values[name]))
        yield response
        if last and self._ends_empty:
            yield self._response(final=True)

    def _response(self, final: bool) -> kserve.InferResponse:
        return kserve.InferResponse(
            model_name=self.model,
            model_version="1",
            id=self._id,
            parameters={FINAL: kserve.Parameter(flag=final)},
        )


def _value_of(parameter: kserve.Parameter) -> Any:
    return getattr(parameter, parameter.WhichOneof("kind") or "flag")


def _pack(datatype: str, value: Any) -> bytes:
    if datatype != "BYTES":
        return struct.pack("<f" if datatype == "FP32" else "<I", value)
    data: bytes = value.encode()
    return struct.pack("<I", len(data)) + data


def _read_inputs(message: kserve.InferRequest, limits: Limits) -> dict[str, list[Any]]:
    if len(message.raw_inputs) not in (0, len(message.inputs)):
        raise invalid("raw_input_contents", "must have an entry for each input")
    inputs: dict[str, list[Any]] = {}
    for index, tensor in enumerate(message.inputs):
        datatype = INPUTS.get(tensor.name)
        if datatype is None:
            raise invalid(tensor.name[:80], f"is not supported; the inputs are {', '.join(INPUTS)}")
        if tensor.datatype != datatype:
            raise invalid(tensor.name, f"must be {datatype}, not {tensor.datatype[:20]!r}")
        if not message.raw_inputs:
            contents = tensor.contents
            inputs[tensor.name] = list(contents.flags if datatype == "BOOL" else contents.strings)
        elif datatype == "BOOL":
            inputs[tensor.name] = list(message.raw_inputs[index][:1])
        else:
            inputs[tensor.name] = _strings(tensor.name, message.raw_inputs[index], limits.media)
    return inputs


def _strings(name: str, data: bytes, limit: int) -> list[bytes]:
    """Splits a raw BYTES tensor, in which each string follows its length in four bytes."""
    strings: list[bytes] = []
    at = 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        if end > len(data) or len(strings) == limit:
            raise invalid(name, f"is cut short, or has more than {limit} strings (limits.media)")
        strings.append(data[at + 4 : end])
        at = end
    return strings
