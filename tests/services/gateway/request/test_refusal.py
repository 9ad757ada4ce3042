from typing import Annotated, Literal

import pytest
from pydantic import Field

from triptych.services.gateway.api.http.bodies import StrictModel, read_body
from triptych.services.gateway.request import errors
from triptych.services.gateway.request.refusal import Refusal

TEXTS = ["secret", "it's secret", "a' secret \"b\" 'secret", "\\' secret", "a: secret\nsecret\\"]


@pytest.mark.parametrize("text", TEXTS)
def test_a_cause_loses_what_it_quotes(text):
    def logged(field, cause):
        return Refusal.of(errors.invalid(field, cause)).cause

    assert logged("model", f"{text!r} is not this model's name") == "? is not this model's name"
    assert logged("role", f"must be user, not {text!r:.6}") == "must be user, not ?"
    assert logged("messages", f"the template refused them: {text}") == "the template refused them"
    assert logged("regex", f"unknown name {text}") == "cannot be enforced"


def test_an_unknown_tag_is_not_logged():
    class Text(StrictModel):
        type: Literal["text"]

    class Image(StrictModel):
        type: Literal["image"]

    class Body(StrictModel):
        part: Annotated[Text | Image, Field(discriminator="type")]

    with pytest.raises(errors.RequestError) as raised:
        read_body(Body, b"""{"part": {"type": "a' secret"}}""")
    assert Refusal.of(raised.value) == Refusal("part.type", "must be one of text, image, not ?")


def test_a_field_keeps_only_names_that_an_api_could_have():
    error = errors.invalid("messages[2].content[0].My secret", "is not supported")
    assert Refusal.of(error) == Refusal("messages[2].content[0].?", "is not supported")


def test_a_limit_is_logged_whole():
    error = errors.overloaded("9 requests are running (limits.requests)")
    assert Refusal.of(error) == Refusal("", str(error))
