"""Finding the line that kills an engine. Here a death is an exception, and the notes are a dict."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemoserve.batch.lines import Line
from nemoserve.batch.poison_lines import DEATHS_TO_FIND_A_LINE, PoisonLineFinder


def chunk_at(first):
    return [Line(position, position) for position in range(first, first + 4)]


def finder(answer, notes):
    return PoisonLineFinder(answer, lambda key: notes.get(key) or {}, notes.__setitem__)


@pytest.mark.parametrize(
    ("kills", "errors", "deaths"),
    [
        (lambda positions, died: died < 3, [], 3),  # Killed from outside.
        (lambda positions, died: len(positions) > 1, [], 3),  # Too much only together.
        (lambda positions, died: 2 in positions, [2], DEATHS_TO_FIND_A_LINE),
        (lambda positions, died: {1, 4} & positions, [1, 4], DEATHS_TO_FIND_A_LINE + 1),
    ],
)
def test_only_a_line_that_kills_by_itself_gets_an_error(kills, errors, deaths):
    notes = {}
    died = 0

    def answer(lines):
        if kills({line.position for line in lines}, died):
            raise SystemExit
        return [line.answer_record(200, b"{}") for line in lines]

    for died in range(deaths):  # noqa: B007
        with pytest.raises(SystemExit):
            finder(answer, notes).records_of(chunk_at(1))
    died += 1
    records = list(map(json.loads, finder(answer, notes).records_of(chunk_at(1))))
    assert [record["id"] for record in records] == [f"batch_req_{n}" for n in (1, 2, 3, 4)]
    assert [record["error"]["line"] for record in records if record["error"]] == errors
    assert not any(notes.values())


def test_a_suspect_shares_the_engine_with_no_other_chunk():
    firsts = range(0, 160, 4)
    notes = {first: {"tries": 2} for first in firsts[3::5]}
    suspected = set(notes)
    running = set()
    seen = []

    def answer(lines):
        running.add(lines[0].position)
        time.sleep(0.005)
        seen.append(running.copy())
        running.remove(lines[0].position)
        return []

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(finder(answer, notes).records_of, map(chunk_at, firsts)))
    assert [len(together) for together in seen if together & suspected] == [1] * len(suspected)
