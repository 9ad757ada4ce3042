"""Any conversation reaches the model whole, whatever its template can express."""

import json

import pytest
import transformers

from support import chat_templates, conversations, tiny
from support.chat_templates import END, TEMPLATES, stand_in_family
from support.conversations import ASKS, CONVERSATIONS, LOOKS, SYSTEM, conversation, says
from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.gateway.prompt.builder import PromptBuilder
from triptych.services.gateway.prompt.summary import describe_chat
from triptych.services.gateway.request.errors import RequestError
from triptych.services.gateway.request.output_format import ReasoningTags
from triptych.services.tokenizer.tokenizer import Tokenizer

MARKERS = {"image": "<image>", "video": "<video>"}


@pytest.fixture(scope="module")
def tokenizer(text_model):
    return Tokenizer(Checkpoint(text_model))


@pytest.fixture
def family(tmp_path):
    """Makes a family whose folder has a config and these files, but no vocabulary."""

    def write(files, markers=MARKERS, **attributes):
        for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
            (tmp_path / name).write_text(content if "jinja" in name else json.dumps(content))
        return stand_in_family(tmp_path, markers, **attributes)

    return write


@pytest.fixture
def render(family, tokenizer):
    def text(template, messages, with_tools=False):
        builder = PromptBuilder(family({"chat_template.jinja": template}), tokenizer)
        return builder._render(conversation(messages, with_tools))

    return text


@pytest.mark.parametrize("markers", [MARKERS, None], ids=["pictures", "text"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_is_lost_or_garbled(family, tokenizer, name, markers):
    files = {"chat_template.jinja": TEMPLATES[name]}
    builder = PromptBuilder(family(files, markers), tokenizer)
    for messages, with_tools in CONVERSATIONS.values():
        messages = messages if markers else conversations.without_pictures(messages)
        prompt = builder._render(conversation(messages, with_tools))
        conversations.assert_nothing_lost(prompt, messages, with_tools, "<image>")


def turns(*written):
    return "".join(f"<|im_start|>{turn}{END}\n" for turn in written) + "<|im_start|>assistant\n"


def test_a_conversation_changes_no_more_than_its_template_needs(render):
    strings = chat_templates.SOME_STRINGS
    assert render(strings, [SYSTEM, ASKS]) == turns("system\nBe brief", "user\nHow warm")
    assert render(strings, [SYSTEM, LOOKS]) == turns("user\nBe brief<image>What is it")
    late = [SYSTEM, says("system", "Be kind"), ASKS, says("system", "Hurry")]
    assert render(chat_templates.FUNCTION_TAGS, late) == turns(
        "system\nBe brief\n\nBe kind", "user\nHow warm\n\nHurry"
    )
    assert render(strings, CONVERSATIONS["text and calls"][0]) == turns(
        "user\nHow warm",
        "assistant\nLet me see",
        'assistant\n{"name": "weather", "parameters": {"city": "Oslo"}}',
        'tool\n"Cold"',
        'assistant\n{"name": "weather", "parameters": {"city": "Lima"}}',
        'tool\n"Mild"',
    )


def test_each_kind_of_file_is_a_part_or_else_its_marker(render):
    only_pictures = chat_templates.NO_SYSTEM.replace("'<' + p.type + '>'", "'(<image>)'")
    messages = [says("user", {"type": "video"}, "and", {"type": "image"})]
    assert render(only_pictures, messages) == turns("user\n<video>and(<image>)")


def test_text_that_would_be_lost_is_refused_unless_the_template_is_the_operators(
    render, family, tokenizer
):
    last_only, messages = "{{ messages[-1].content }}", CONVERSATIONS["system"][0]
    with pytest.raises(RequestError, match="leave out some of their text"):
        render(last_only, messages)
    builder = PromptBuilder(family({}), tokenizer, last_only)
    assert builder._render(conversation(messages, False)) == "And now"
    with pytest.raises(RequestError, match="order"):
        render(chat_templates.ALTERNATING, [conversations.ANSWERS, ASKS])


def test_the_template_is_the_one_that_transformers_reads(family, tokenizer):
    files = {
        "tokenizer_config.json": {"chat_template": "tokenizer"},
        "chat_template.jinja": "jinja",
        "chat_template.json": {"chat_template": "json"},
        "processor_config.json": {"chat_template": "processor"},
    }
    chosen = []
    for name, content in files.items():
        seeing = family({name: content})
        read, _ = transformers.ProcessorMixin.get_processor_dict(seeing.checkpoint.folder)
        chosen.append(PromptBuilder(seeing, tokenizer).chat_format.source)
        assert chosen[-1] == read.get("chat_template", "tokenizer")
    assert chosen == ["tokenizer", "jinja", "json", "processor"]
    assert PromptBuilder(family({}, None), tokenizer).chat_format.source == "jinja"


def test_a_tokenizer_may_have_another_template_for_tools(family, tokenizer):
    named = {"default": chat_templates.NO_SYSTEM, "tool_use": chat_templates.KEY_TAGS}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    files = {"tokenizer_config.json": {"chat_template": listed}}
    builder = PromptBuilder(family(files, None), tokenizer)
    assert "system" not in builder._render(conversation([SYSTEM, ASKS], False))
    assert "<arg_key>city" in builder._render(conversation(*CONVERSATIONS["result"]))


@pytest.mark.parametrize("markers", [MARKERS, None], ids=["pictures", "text"])
def test_a_model_with_no_template_takes_prompts_but_no_chats(family, tokenizer, markers):
    builder = PromptBuilder(family({}, markers), tokenizer)
    assert builder.write_raw("Go", None, True).tokens == tokenizer.encode("Go")
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        builder.write(conversation([ASKS], False))


def test_qwen2_audio_has_its_processors_default_template(family, tokenizer):
    files = {
        "config.json": {"model_type": "qwen2_audio"},
        "tokenizer_config.json": {"chat_template": tiny.TEXT_TEMPLATE},
    }
    markers = {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"}
    builder = PromptBuilder(family(files, markers), tokenizer)
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(), tiny.tokenizer()
    )
    sound = {"type": "audio"}
    expected = processor.apply_chat_template(
        [{"role": "user", "content": [sound, {"type": "text", "text": "What?"}]}],
        add_generation_prompt=True,
    )
    assert "Audio 1: " in expected
    assert builder._render(conversation([says("user", sound, "What?")], False)) == expected


def test_reasoning_tags_are_learned_from_the_template(family, tokenizer):
    builder = PromptBuilder(family({"chat_template.jinja": chat_templates.BARE_KEYS}), tokenizer)
    assert builder.chat_format.reasoning_tags == ReasoningTags("<|channel>thought", "<channel|>")


@pytest.mark.parametrize(
    ("name", "syntax", "end"),
    [
        ("function tags", "<function=...> tags", END),
        ("key tags", "<arg_key> tags", END),
        ("bare keys", "<|tool_call>call:NAME{...}", "<turn|>"),
        ("some strings", "bare JSON", END),
        ("first part", "Triptych's plain syntax", END),
    ],
)
def test_a_summary_needs_no_vocabulary(family, name, syntax, end):
    summary = describe_chat(family({"chat_template.jinja": TEMPLATES[name]}))
    assert (summary.tool_syntax, list(map(str, summary.end_tokens))) == (syntax, [end])


def test_a_summary_says_as_much_as_the_files_do(family, text_model):
    def said(family):
        summary = describe_chat(family)
        return ", ".join(map(str, summary.end_tokens)), summary.tool_syntax

    unknown = "unknown: no chat template among these files"
    assert said(family({"config.json": {"text_config": {"eos_token_id": 7}}})) == ("7", unknown)
    added = {"7": {"content": "<a>"}, "9": {"content": "<b>"}}
    stated = {"eos_token": {"content": "<b>"}, "added_tokens_decoder": added}
    files = {"config.json": {"eos_token_id": 7}, "tokenizer_config.json": stated}
    assert said(family(files)) == ("<a> (7), <b> (9)", unknown)
    assert said(stand_in_family(text_model)) == (f"{END} (2)", "Triptych's plain syntax")
