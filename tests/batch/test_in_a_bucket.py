"""A batch whose input and output are in a bucket. Each run is on a node that has nothing of the last."""

import itertools
import json

import pytest

from nemoserve.batch.opening import open_journal
from nemoserve.errors import ConfigError, OutputError
from tests.batch.test_files import answer, entry
from tests.support.killing import KilledError, die_at_write

FILES = ("s3://models/in.jsonl", "s3://models/out.jsonl")
IDS = [f"é{number}" for number in range(5)]


@pytest.fixture(autouse=True)
def requests(s3):
    s3.pipe(FILES[0], "\n".join(map(entry, IDS)).encode())


def assert_finished(s3):
    assert [json.loads(line)["custom_id"] for line in s3.cat_file(FILES[1]).splitlines()] == IDS
    assert s3.find("models") == ["models/in.jsonl", "models/out.jsonl", "models/out.jsonl.progress"]


def test_it_goes_on_where_it_was_and_shows_no_output_until_the_end(s3, tmp_path):
    answer(FILES, most=2)
    assert not s3.exists(FILES[1])
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert answer(FILES) == [1, 2, 3]
    assert_finished(s3)
    assert answer(FILES) == []


def test_a_kill_at_any_write_loses_no_record_that_was_saved(s3, monkeypatch):
    for step in itertools.count():
        answer(FILES, most=2, restart=True)
        with monkeypatch.context() as patch:
            die_at_write(patch, step)
            try:
                answer(FILES)
                break
            except KilledError:
                pass
        for claim in s3.find(f"{FILES[1]}.partial/claims"):  # It would lapse.
            s3.rm_file(claim)
        assert answer(FILES) in ([1, 2, 3], []), step
        assert_finished(s3)
    assert step > 4


def test_a_changed_input_is_refused(s3):
    answer(FILES, most=2)
    s3.pipe(FILES[0], entry("other").encode())
    with pytest.raises(OutputError, match=r"has changed since s3://models/out\.jsonl was begun"):
        answer(FILES)
    assert answer(FILES, restart=True) == [1]


def test_an_output_that_is_not_ours_is_left_alone(s3):
    s3.pipe(FILES[1], b"mine\n")
    with pytest.raises(OutputError, match="no batch's progress lies beside it"):
        answer(FILES)
    assert s3.cat_file(FILES[1]) == b"mine\n"


def test_a_second_batch_on_one_output_is_turned_away():
    with open_journal(*FILES, restart=False), pytest.raises(OutputError, match="Another process is writing"):
        answer(FILES)


def test_a_missing_input_is_named():
    with pytest.raises(ConfigError, match=r"s3://models/absent\.jsonl does not exist"):
        answer(("s3://models/absent.jsonl", FILES[1]))
