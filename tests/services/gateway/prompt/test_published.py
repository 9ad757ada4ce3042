"""Prompts and end tokens under the files that publishers ship, against transformers.

TRIPTYCH_PUBLISHED names a folder of folders, each `publisher--model`, with a model's small files.
"""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

from support.chat_templates import stand_in_family
from support.conversations import (
    CONVERSATIONS,
    TOOLS,
    assert_nothing_lost,
    conversation,
    without_pictures,
)
from triptych.runners.interface.media import Modality
from triptych.runners.models.registry import open_model
from triptych.services.gateway.output.argument_grammar import argument_grammar
from triptych.services.gateway.output.grammar import build_grammar
from triptych.services.gateway.output.parser import OutputParser, OutputSection
from triptych.services.gateway.prompt.builder import PromptBuilder
from triptych.services.gateway.prompt.summary import describe_chat
from triptych.services.gateway.request.output_format import OutputFormat
from triptych.services.tokenizer.end_tokens import end_token_ids
from triptych.services.tokenizer.grammars import GrammarCompiler
from triptych.services.tokenizer.tokenizer import Tokenizer

PUBLISHED = os.environ.get("TRIPTYCH_PUBLISHED")
pytestmark = pytest.mark.skipif(not PUBLISHED, reason="TRIPTYCH_PUBLISHED is not set")

PLAIN, HERMES = "Triptych's plain syntax", "JSON in <tool_call>"
QWEN_ENDS = {"<|im_end|>", "<|endoftext|>"}
LLAMA_ENDS = {"<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"}
GLM_ENDS = {"<|endoftext|>", "<|user|>", "<|observation|>", "</answer>"}
# By model type: the end tokens and the tool syntax.
EXPECTED = {
    "gemma3": ({"<eos>", "<end_of_turn>"}, PLAIN),
    "gemma4": ({"<eos>", "<turn|>", "<|tool_response>"}, "<|tool_call>call:NAME{...}"),
    "glm4v": (GLM_ENDS, PLAIN),
    "llama": (LLAMA_ENDS, "bare JSON"),
    "llava": ({"</s>"}, PLAIN),
    "llava_next": ({"</s>"}, PLAIN),
    "mistral3": ({"</s>"}, PLAIN),
    "mllama": (LLAMA_ENDS, "bare JSON"),
    "qwen2_5_vl": (QWEN_ENDS, PLAIN),
    "qwen2_vl": (QWEN_ENDS, PLAIN),
    "qwen3": (QWEN_ENDS, HERMES),
    "qwen3_5": (QWEN_ENDS, "<function=...> tags"),
    "qwen3_5_moe": (QWEN_ENDS, "<function=...> tags"),
    "qwen3_vl": (QWEN_ENDS, HERMES),
    "ultravox": (LLAMA_ENDS, "bare JSON"),
}
# These publishers document lists of parts throughout. The others use a string for a lone text.
ALWAYS_LISTS = ("gemma3", "llava", "llava_next")
# The ids of tokens that some folders leave to tokenizer.json.
GEMMA = {"<pad>": 0, "<eos>": 1, "<bos>": 2, "<unk>": 3}
UNSTATED = {
    "gemma3": GEMMA | {"<start_of_turn>": 105, "<end_of_turn>": 106},
    "gemma4": GEMMA
    | {"<|tool_call>": 48, "<tool_call|>": 49, "<|tool_response>": 50, '<|"|>': 52}
    | {"<|channel>": 100, "<channel|>": 101, "<|turn>": 105, "<turn|>": 106},
    "llava_next": {"<s>": 1, "</s>": 2},
    "qwen3_5_moe": {"<|endoftext|>": 248044, "<|im_start|>": 248045, "<|im_end|>": 248046},
}
STAND_IN_MARKERS = {
    "glm4v": {"image": "<|image|>"},  # Its processor would need the real vocabulary.
    # These two folders have no preprocessor's config.
    "llava_next": {"image": "<image>"},
    "qwen3_5_moe": {"image": "<|image_pad|>", "video": "<|video_pad|>"},
    "ultravox": None,  # It is not served, but its template is Llama's.
}


def family_of(folder, kind):
    if kind in STAND_IN_MARKERS:
        return stand_in_family(folder, STAND_IN_MARKERS[kind])
    return open_model(str(folder))


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def has_template(folder):
    stated = read(folder / "tokenizer_config.json").get("chat_template")
    return stated or any(folder.glob("chat_template.*"))


def write_vocabulary(folder, kind):
    """Bytes, and the special tokens at their ids. Like the real one, it adds any start token."""
    config = read(folder / "tokenizer_config.json")
    stated = config.get("added_tokens_decoder", {})
    special = UNSTATED.get(kind, {}) | {t["content"]: int(id_) for id_, t in stated.items()}
    taken, letters = set(special.values()), sorted(pre_tokenizers.ByteLevel.alphabet())
    free = [id_ for id_ in range(max(taken) + 257) if id_ not in taken]
    vocabulary = {letters[n] if n < 256 else f"unused{n}": id_ for n, id_ in enumerate(free)}
    backend = Backend(models.BPE(vocabulary | special, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(UNSTATED.get(kind, {})))
    if start := config.get("bos_token"):
        adds = [(start, special[start])]
        backend.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=adds)
    backend.save(str(folder / "tokenizer.json"))
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


class TextProcessor(transformers.ProcessorMixin):
    """What all of transformers' processors do with a template, without any pictures' pixels."""

    def __init__(self, tokenizer, chat_template):
        super().__init__(tokenizer, chat_template=chat_template)


FOLDERS = sorted(filter(has_template, Path(PUBLISHED).glob("*--*"))) if PUBLISHED else []


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: folder.name)
def model(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("model"), read(request.param / "config.json")
    kind = kind["model_type"]
    shutil.copytree(request.param, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    family = family_of(folder, kind)
    summary = describe_chat(family)
    write_vocabulary(folder, kind)
    tokenizer, reference = Tokenizer(family.checkpoint), transformers.AutoTokenizer
    reference = reference.from_pretrained(folder)
    if family.processor:
        found, _ = transformers.ProcessorMixin.get_processor_dict(folder)
        reference = TextProcessor(reference, found.get("chat_template", reference.chat_template))
    return SimpleNamespace(
        kind=kind,
        family=family,
        summary=summary,
        tokenizer=tokenizer,
        reference=reference,
        builder=PromptBuilder(family, tokenizer),
        marker=family.processor and family.processor.markers[Modality.IMAGE],
    )


def as_documented(messages, kind):
    def content(parts):
        if kind not in ALWAYS_LISTS and len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        return [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]

    return [message | {"content": content(message["content"])} for message in messages]


def test_prompts_are_whole_and_equal_transformers_wherever_those_are(model):
    compared = set()
    for name, (messages, with_tools) in CONVERSATIONS.items():
        messages = messages if model.marker else without_pictures(messages)
        chat = conversation(messages, with_tools)
        prompt = model.builder._render(chat)
        assert_nothing_lost(prompt, messages, with_tools, model.marker)
        given = as_documented(messages, model.kind)
        options = {"tools": TOOLS if with_tools else None, "add_generation_prompt": True}
        try:
            expected = model.reference.apply_chat_template(given, tokenize=False, **options)
            assert_nothing_lost(expected, messages, with_tools, model.marker)
        except Exception:  # The template refuses this conversation, or loses a part of it.
            continue
        assert prompt == expected, name
        compared.add(name)
        if not chat.files:
            options |= {"tokenize": True, "return_dict": True}
            tokens = model.reference.apply_chat_template(given, **options)["input_ids"]
            assert model.builder.write(chat).tokens == tokens
    assert compared >= {"question", "system", "pictures"}
    if EXPECTED[model.kind][1] != PLAIN:
        assert compared >= {"tools", "result", "after a result"}


def test_end_tokens_and_the_summary(model):
    ends, syntax = EXPECTED[model.kind]
    ids = end_token_ids(model.family.checkpoint, model.tokenizer)
    assert {model.tokenizer.decode([id_]) for id_ in ids} == ends
    assert model.summary.tool_syntax == describe_chat(model.family).tool_syntax == syntax
    # Without the vocabulary, each is still known by its id or by its text.
    known = model.tokenizer.added_tokens
    assert {known[t.text] if t.id is None else t.id for t in model.summary.end_tokens} == set(ids)


def test_the_templates_own_calls_pass_the_grammar_and_are_read_back(model):
    chat_format, tokenizer = model.builder.chat_format, model.tokenizer
    if not (syntax := chat_format.native_syntax):
        return
    arguments = {"city": 'a "b"\n<c>', "days": [1, {"k": "7"}], "code": "7", "on": True, "no": None}
    schema = {"properties": {key: {} for key in arguments} | {"code": {"type": "string"}}}
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}]
    messages[1]["tool_calls"] = [call] * (count := 2 if syntax.between else 1)
    text = model.reference.apply_chat_template(messages, tools=TOOLS, tokenize=False)
    tokens = tokenizer.encode(syntax.opening.join(["", *text.split(syntax.opening)[-count:]]))
    ends = end_token_ids(model.family.checkpoint, tokenizer)
    tokens = tokens[: next(at for at, token in enumerate(tokens) if token in ends) + 1]

    tool = argument_grammar("weather", schema, True, syntax.arguments, tokenizer)
    form = OutputFormat(None, False, syntax, ["weather"], argument_types={"weather": tool.types})
    request = SimpleNamespace(constraint=None, must_call=False, single_call=False)
    grammar = build_grammar(request, form, {"weather": tool}, tokenizer)
    GrammarCompiler(model.family.checkpoint, tokenizer.size).start(grammar, tokens)  # Or raises.
    found = OutputParser(form).add(tokenizer.decode(tokens[:-1]), last=True)
    read_back = [json.loads(part) for section, part in found if section is OutputSection.ARGUMENTS]
    assert read_back == [arguments] * count
