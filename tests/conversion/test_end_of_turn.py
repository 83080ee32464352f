"""A chat stops at the token with which its template ends the assistant's turn."""

import pytest

from nemoserve import convert
from tests.support.references import BRIDGE, read_json
from tests.support.refused_conversions import assert_refused

END_OF_TEXT, HEADER, END = 496, 497, 499


@pytest.fixture
def source(tmp_path):
    """The reference, with an end-of-turn token that has no usual name and is not the EOS."""
    source = BRIDGE.unpacked(tmp_path / "source")
    for path in source.glob("iter_*/tokenizer/*"):
        text = path.read_text().replace('"eos_token": "<|eot_id|>"', '"eos_token": "<|end_of_text|>"')
        path.write_text(text.replace("<|eot_id|>", "<|end|>"))
    (source / "iter_0000000/tokenizer/special_tokens_map.json").unlink(missing_ok=True)
    return source


def with_template(source, template):
    (source / "iter_0000000/tokenizer/chat_template.jinja").write_text(template)
    return source


def stop_ids(source, tmp_path):
    return read_json(convert(source, tmp_path / "out") / "generation_config.json")["eos_token_id"]


def test_the_token_after_an_answer_stops_the_chat(source, tmp_path):
    assert stop_ids(source, tmp_path) == [END_OF_TEXT, END]


def test_a_token_that_ends_only_other_turns_does_not(source, tmp_path):
    template = "{% for m in messages %}{{ m.content + ('<|end|>' if m.role == 'user' else eos_token) }}{% endfor %}"
    assert stop_ids(with_template(source, template), tmp_path) == END_OF_TEXT


def test_where_nothing_ends_a_turn_the_start_of_the_next_one_stops_the_chat(source, tmp_path):
    template = "{% for m in messages %}<|start_header_id|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert stop_ids(with_template(source, template), tmp_path) == [END_OF_TEXT, HEADER]


@pytest.mark.parametrize("template", ["{{ raise_exception('No.') }}", "{{ ''.__class__.__mro__[1].__subclasses__() }}"])
def test_a_template_that_cannot_be_run_adds_no_stop(template, source, tmp_path):
    assert stop_ids(with_template(source, template), tmp_path) == END_OF_TEXT


def test_a_template_that_takes_all_memory_is_refused(source):
    assert_refused(with_template(source, "{{ messages[0].content * 10**10 }}"), "chat template", "too much")
