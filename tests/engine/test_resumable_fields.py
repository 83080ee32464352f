"""Which fields of a request keep another replica from continuing its stream exactly."""

import pytest

from nemoserve.engine.requests.bodies import why_not_resumable


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("seed", 0),
        ("echo", True),
        ("presence_penalty", 0.1),
        ("bad_words", ["x"]),
        ("next_years_option", 1),
    ],
)
def test_a_field_that_prevents_resuming_is_named(field, value):
    assert field in why_not_resumable({field: value})


def test_defaults_that_clients_spell_out_can_be_resumed():
    defaults = {
        "n": 1,
        "presence_penalty": 0.0,
        "logprobs": False,
        "tools": [],
        "user": None,
        "response_format": {"type": "text"},
    }
    assert why_not_resumable(defaults | {"temperature": 0, "seed": 5}) is None
