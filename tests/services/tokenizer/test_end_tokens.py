"""An answer ends at any token that any of a checkpoint's files names as an end."""

import json
from types import SimpleNamespace

import pytest

from triptych.runners.loading.checkpoint import Checkpoint
from triptych.services.tokenizer.end_tokens import end_token_ids

NAMES = SimpleNamespace(named_tokens={"eos_token": "</s>"}, added_tokens={"</s>": 5, "<turn>": 6})


@pytest.mark.parametrize(
    ("template", "from_template"),
    [
        ("{% for m in messages %}{{ m.content }}\n<turn>{% endfor %}", [6]),
        ("{% for m in messages %}{{ m.content[0].text + '<turn>' }}{% endfor %}", [6]),
        ("{% for m in messages %}{{ m.content }}<br>{% endfor %}", []),
        ("{% for m in messages %}<turn>{{ m.content }}{% endfor %}", []),
        ("{% broken", []),
    ],
    ids=["strings", "lists", "no token", "opens turns", "broken"],
)
def test_end_tokens_are_the_union_of_all_that_are_named(tmp_path, template, from_template):
    config = {"eos_token_id": [2, 3], "text_config": {"eos_token_id": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (tmp_path / "chat_template.jinja").write_text(template)
    assert end_token_ids(Checkpoint(tmp_path), NAMES) == [1, 2, 3, 4, 5, *from_template]
