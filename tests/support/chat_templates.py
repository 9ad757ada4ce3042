"""Chat templates of our own writing, each with the awkward traits of some that are published."""

from types import SimpleNamespace

from support import tiny
from triptych.runners.interface.media import Modality
from triptych.runners.loading.checkpoint import Checkpoint

END = "<end_of_utterance>"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
EITHER_FORM = (
    "{% macro say(content) %}{% if content is string %}{{ content }}{% else %}"
    "{% for p in content %}{{ p.text if p.type == 'text' else '<' + p.type + '>' }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)
LISTING = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"


def _turns(body, before="", end=END):
    turn = "<|im_start|>{{ m.role }}\n" + body + end + "{{ '\\n' }}"
    return EITHER_FORM + before + "{% for m in messages %}" + turn + "{% endfor %}" + OPENING


def _calling(call, before="", end=END):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return _turns("{{ say(m.content) }}" + calls, LISTING + before, end)


# As Qwen3.5's: arguments are in tags, True and None are Python's, and only the first message may
# be a system message.
FUNCTION_TAGS = _calling(
    "{{ '\\n' * (not loop.first) }}<tool_call>\n<function={{ f.name }}>\n"
    "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>",
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}",
)
# As GLM's: the tags are tokens, and nothing closes a tool's name.
KEY_TAGS = _calling(
    "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
    "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
)
# As Gemma 4's: keys are bare and sorted, a token quotes strings, reasoning is in a channel and is
# kept only beside calls, another token ends a turn of calls, and a result needs its call.
BARE_KEYS = (
    EITHER_FORM + '{% macro put(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}"
    "{{ ',' * (not loop.last) }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ put(x) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson if v is boolean else v }}{% endif %}{% endmacro %}"
    + LISTING
    + "{% for m in messages %}{% if m.role != 'tool' %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>"
    "{% endif %}{{ m.content if m.role == 'system' else say(m.content) }}"
    "{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ put(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{{ '<|tool_response>' if m.tool_calls else '<turn|>\\n' }}"
    "{% elif loop.previtem.tool_calls or loop.previtem.role == 'tool' %}"
    "{{ say(m.content) }}<turn|>\n{% endif %}{% endfor %}" + OPENING
)
# As Llama 3.2 Vision's: system and tool content, and with tools the first question, must be
# strings. A system message cannot go with a picture. A turn has one call, and then no text.
SOME_STRINGS = _turns(
    "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}"
    "{% elif m.role == 'system' or (tools and loop.index0 < 2) %}{{ m.content | trim }}"
    "{% else %}{{ say(m.content) }}{% endif %}",
    LISTING + "{% for m in messages if messages[0].role == 'system' %}"
    "{% for p in m.content if p.type == 'image' %}{{ raise_exception('picture') }}{% endfor %}"
    "{% endfor %}",
)
# As LLaVA-NeXT's: content must be a list, of which only a user's is read beyond its first part.
FIRST_PART = _turns(
    "{% if m.role == 'user' %}{{ say(m.content | list) }}"
    "{% elif m.role == 'tool' %}{{ raise_exception('no tools') }}"
    "{% else %}{{ m.content[0].text }}{% endif %}"
)
# As Gemma 3's: roles must alternate, each part is trimmed, and the system prompt needs a turn.
ALTERNATING = (
    "{% set told = messages[0].role == 'system' %}{% for m in messages[told:] %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('order') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ messages[0].content[0].text if told and loop.first }}"
    "{% for p in m.content %}{{ p.text | trim if p.type == 'text' else '<' + p.type + '>' }}"
    "{% endfor %}" + END + "\n{% endfor %}" + OPENING
)
# As GLM-4.1V's and Qwen3-VL's: only a user's content may be a list, and some messages vanish.
DROPPING = _turns(
    "{% if m.role == 'user' %}{{ say(m.content) }}"
    "{% elif m.role == 'assistant' or (m.role == 'system' and loop.first) %}{{ m.content }}"
    "{% endif %}"
)
NO_SYSTEM = _turns("{{ raise_exception('no') if m.role == 'system' else say(m.content) }}")

CALLING = {"function tags": FUNCTION_TAGS, "key tags": KEY_TAGS, "bare keys": BARE_KEYS}
TEMPLATES = CALLING | {
    "some strings": SOME_STRINGS,
    "first part": FIRST_PART,
    "alternating": ALTERNATING,
    "dropping": DROPPING,
    "no system": NO_SYSTEM,
}
ADDED = [f"<{end}{name}>" for name in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]
SPECIAL = [
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'),
    *("<|channel>", "<channel|>", "<turn|>"),
]


def words(template):
    """A tokenizer in which these templates' tags are tokens, as they are in their models."""
    return tiny.tokenizer(template, ADDED, SPECIAL)


def stand_in_family(folder, markers=None, **attributes):
    """All that prompts need of a family."""
    markers = {Modality(kind): marker for kind, marker in (markers or {}).items()}
    processor = SimpleNamespace(markers=markers, placeholders=(), **attributes) if markers else None
    return SimpleNamespace(checkpoint=Checkpoint(folder), processor=processor)
