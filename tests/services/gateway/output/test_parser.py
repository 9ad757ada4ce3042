"""An answer's text is split into reasoning, text and tool calls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.services.gateway.output.parser import OutputParser, OutputSection
from triptych.services.gateway.prompt.syntax import PLAIN_SYNTAX
from triptych.services.gateway.request.output_format import THINK_TAGS, OutputFormat

WORDS = st.lists(st.sampled_from(["<", "</", "think", "<tool", "}", '"', "\\", "x", "{"])).map(
    "".join
)


@given(WORDS, WORDS, st.lists(st.tuples(st.sampled_from(["a", "ab"]), WORDS)), st.data())
def test_sections_do_not_depend_on_how_the_text_is_split(reasoning, text, calls, data):
    syntax, calls = PLAIN_SYNTAX, [(name, json.dumps({"k": {v: v}})) for name, v in calls]
    written = syntax.between.join(name + syntax.middle + arguments for name, arguments in calls)
    whole = f"<think>\n{reasoning}</think>\n\n{text}" + (
        syntax.opening + written + syntax.closing
    ) * bool(calls)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
    parser = OutputParser(OutputFormat(THINK_TAGS, tool_call_syntax=syntax, tool_names=["a", "ab"]))
    found = [
        x for a, b in zip([0, *cuts], [*cuts, None], strict=True) for x in parser.add(whole[a:b])
    ]
    found += parser.add("", last=True)
    expected = [reasoning, text, "".join(n for n, _ in calls), "".join(a for _, a in calls)]
    assert ["".join(x for s, x in found if s is section) for section in OutputSection] == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" <thi", {"TEXT": " <thi"}),
        ("<think>\nso</thi", {"REASONING": "so</thi"}),
        ("so <tool_c", {"TEXT": "so <tool_c"}),
        ('<tool_call>{"name": "a", "arguments": {}}</tool_c', {"NAME": "a", "ARGUMENTS": "{}"}),
    ],
)
def test_an_answer_that_ends_within_a_mark_shows_it_unless_a_call_has_begun(answer, expected):
    parser = OutputParser(OutputFormat(THINK_TAGS, tool_call_syntax=PLAIN_SYNTAX, tool_names=["a"]))
    sections = {}
    for section, text in parser.add(answer) + parser.add("", last=True):
        sections[section.name] = sections.get(section.name, "") + text
    assert sections == expected
