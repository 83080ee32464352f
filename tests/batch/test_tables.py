"""Batches over tables, with no Ray. The made-up model answers each prompt in capitals."""

import csv
import datetime
import decimal
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemoserve.batch.tables.batch import TableBatch
from nemoserve.batch.tables.requests import RowRequests, request_for_row
from nemoserve.errors import ConfigError, OutputError
from tests.support.references import ROOT, run_cli

GENERATING = ("/v1/completions", "/v1/chat/completions")
CLEAN_CSV = 'id,prompt\n007,"héllo, you"\n8,"two\nlines"\n'
ANSWERED = [
    {"id": "007", "prompt": "héllo, you", "response": "HÉLLO, YOU", "error": None},
    {"id": "8", "prompt": "two\nlines", "response": "TWO\nLINES", "error": None},
]
CHAT = [{"role": "user", "content": "hi"}]


def shout(line):
    body = json.loads(line.body)
    if "messages" in body:
        return {"choices": [{"message": {"content": body["messages"][-1]["content"].upper()}}]}
    return {"choices": [{"text": body["prompt"].upper()}]}


def run(source, output, *, most=None, routes=GENERATING, model=shout, column="prompt", **fields):
    """Answer the pending rows, the last first. Returns the requests that were made."""
    batch = TableBatch(str(source), str(output), RowRequests("m", column, fields))
    asked = []
    with batch.open_journal(restart=False) as journal:
        journal.require_same_models({"m": ""}, {"m": 0})
        for line in list(journal.index.pending())[::-1][:most]:
            if line.problem:
                journal.append(line.refusal_record("invalid_line", line.problem))
            else:
                asked.append(request_for_row(line, routes))
                journal.append(line.answer_record(200, json.dumps(model(asked[-1])).encode()))
        if most is None:
            journal.finish()
            batch.write_output(journal)
    return asked


def as_json_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def as_parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def csv_rows(data):
    return list(csv.DictReader(io.StringIO(data.decode(), newline="")))


def json_rows(data):
    return [json.loads(line) for line in data.splitlines()]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


PLAIN_ROWS = [{"id": row["id"], "prompt": row["prompt"]} for row in ANSWERED]
INPUTS = {
    "in.csv": CLEAN_CSV.encode(),
    "in.csv.gz": gzip.compress(CLEAN_CSV.encode()),
    "in.tsv": 'id\tprompt\n007\théllo, you\n8\t"two\nlines"\n'.encode(),
    "in.jsonl": as_json_lines(PLAIN_ROWS),
    "in.jsonl.gz": gzip.compress(as_json_lines(PLAIN_ROWS)),
    "in.parquet": as_parquet(pa.Table.from_pylist(PLAIN_ROWS)),
}
READERS = {
    "out.jsonl": json_rows,
    "out.jsonl.gz": lambda data: json_rows(gzip.decompress(data)),
    "out.csv": lambda data: [row | {"error": row["error"] or None} for row in csv_rows(data)],
    "out.parquet": lambda data: pq.read_table(io.BytesIO(data)).to_pylist(),
}


@pytest.mark.parametrize("output", READERS)
@pytest.mark.parametrize("source", INPUTS)
def test_rows_come_out_in_order_with_all_their_columns(source, output, saved, tmp_path):
    run(saved(source, INPUTS[source]), tmp_path / output)
    assert READERS[output]((tmp_path / output).read_bytes()) == ANSWERED


def test_parquet_keeps_its_types(saved, tmp_path):
    columns = {
        "prompt": pa.array(["a", "b"]).dictionary_encode(),
        "small": pa.array([1, None], pa.int8()),
        "at": pa.array([datetime.datetime(2026, 1, 2), None], pa.timestamp("ms", "UTC")),
        "exactly_at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns")),
        "price": pa.array([decimal.Decimal("1.10"), None]),
        "raw": [b"\xff", b""],
        "nested": [{"tags": ["x"]}, None],
    }
    source = saved("in.parquet", as_parquet(pa.table(columns)))
    run(source, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").drop_columns(["response", "error"]) == pq.read_table(source)


def test_a_folder_in_a_bucket_is_read_in_the_order_of_its_parts_and_goes_on_after_a_stop(s3):
    for number in (10, 9, 2):
        s3.pipe(f"models/in/part-{number}.parquet", as_parquet(pa.table({"prompt": [f"p{number}"]})))
    s3.pipe("models/in/_SUCCESS", b"")
    assert len(run("s3://models/in", "s3://models/out", most=2)) == 2
    assert s3.find("models/out/") == []
    assert len(run("s3://models/in", "s3://models/out")) == 1
    table = pq.read_table(io.BytesIO(s3.cat_file("models/out/part-00000.parquet")))
    assert table["response"].to_pylist() == ["P2", "P9", "P10"]


@pytest.mark.parametrize(
    "content",
    [
        "\N{BYTE ORDER MARK}" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        f"\n,\n{CLEAN_CSV}\n,\n",
        'id,prompt,,\n007,"héllo, you",,\n8,"two\nlines",,',
    ],
    ids=["BOM", "CRLF", "CR", "empty rows", "empty columns"],
)
def test_csv_as_a_spreadsheet_saves_it_gives_the_same(content, saved, tmp_path):
    run(saved("IN.CSV", content), tmp_path / "out.jsonl", column=" Prompt")
    assert json_rows((tmp_path / "out.jsonl").read_bytes()) == ANSWERED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id;prompt\n1;a\n", "seem to have another separator"),
        ("in.csv", CLEAN_CSV.encode("cp1252"), "save it as `CSV UTF-8`"),
        ("in.csv", CLEAN_CSV.encode("utf-16-le"), "save it as `CSV UTF-8`"),
        ("in.csv", "id,prompt\n1,a,b\n", "Line 2 of .* more cells than the 2"),
        ("in.csv", f"My questions\n{CLEAN_CSV}", "Delete any title"),
        ("in.csv", 'id,prompt\n1,"a\n', "is not sound"),
        ("in.csv", "prompt,prompt\na,b\n", "two columns named 'prompt'"),
        ("in.csv", "id,promt\n1,a\n", "no column 'prompt'. Name one of these by --column: 'id', 'promt'"),
        ("in.csv", "prompt,response\na,b\n", "a column named response"),
        ("in.csv", "prompt\n", "has no rows"),
        ("in.jsonl", '[{"prompt": "a"}]', "Line 1 of .* is not one JSON object"),
        ("in.jsonl.gz", INPUTS["in.jsonl.gz"][:-9], "is damaged"),
        ("in.parquet", CLEAN_CSV, "is damaged, or is not .parquet"),
        ("in.xlsx", "", "is no table"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(name, content, cause, saved, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        run(saved(name, content), tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_a_row_with_no_prompt_gets_an_error_and_keeps_its_place(saved, tmp_path):
    run(saved("in.jsonl", as_json_lines([{"id": 1}, {"prompt": "a"}, {"prompt": 7}])), tmp_path / "out.jsonl")
    first, second, third = json_rows((tmp_path / "out.jsonl").read_bytes())
    assert second == {"prompt": "a", "response": "A", "error": None}
    assert first == {"id": 1, "response": None, "error": "Its prompt is empty, or is neither text nor chat messages."}
    assert third["error"] == first["error"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", as_json_lines([{"prompt": CHAT}])),
        ("in.csv", 'prompt\n"[{""role"": ""user"", ""content"": ""hi""}]"\n'),
        ("in.parquet", as_parquet(pa.table({"prompt": [[CHAT[0] | {"name": None}]]}))),
    ],
    ids=["JSONL", "CSV", "Parquet"],
)
def test_a_column_may_hold_chat_messages(name, content, saved, tmp_path):
    (request,) = run(saved(name, content), tmp_path / "out.jsonl", temperature=0)
    assert request.url == "/v1/chat/completions"
    assert json.loads(request.body) == {"model": "m", "messages": CHAT, "temperature": 0}


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "＝1"])
def test_text_never_becomes_a_formula(formula, saved, tmp_path):
    run(saved("in.jsonl", as_json_lines([{"prompt": formula, formula: -1.5}])), tmp_path / "out.csv")
    quoted = f"'{formula}"
    (row,) = csv_rows((tmp_path / "out.csv").read_bytes())
    assert row == {"prompt": quoted, quoted: "-1.5", "response": quoted, "error": ""}


@settings(max_examples=30)
@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1, max_size=4))
def test_any_text_passes_through_json_lines_unchanged(tmp_path_factory, prompts):
    folder = tmp_path_factory.mktemp("table")
    (folder / "in.jsonl").write_text("\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in prompts))
    run(folder / "in.jsonl", folder / "out.jsonl")
    rows = json_rows((folder / "out.jsonl").read_bytes())
    assert [(row["prompt"], row["response"]) for row in rows] == [(text, text.upper()) for text in prompts]


def test_other_settings_do_not_mix_with_the_rows_that_are_done(saved, tmp_path):
    source = saved("in.csv", CLEAN_CSV)
    run(source, tmp_path / "out.csv", most=1, max_tokens=1)
    with pytest.raises(OutputError, match="--restart"):
        run(source, tmp_path / "out.csv", max_tokens=2)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("in/rows.csv", "is the input"),
        ("in/out.csv", "lies in its folder"),
        ("mine.csv", "exists"),
        ("a.xlsx", "must end"),
    ],
)
def test_an_output_that_would_do_harm_is_refused(output, cause, saved, tmp_path):
    saved("in/rows.csv", CLEAN_CSV)
    saved("mine.csv", "mine")
    with pytest.raises(OutputError, match=cause):
        run(tmp_path / "in", tmp_path / output)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--column", "text"], "Name the model for its rows by --model"),
        (["--model", "atlass"], "no model 'atlass'"),
        (["--model", "atlas", "--set", "stream=true"], "--set stream cannot be used"),
    ],
)
def test_flags_that_do_not_fit_are_refused_before_ray_starts(flags, cause, saved, tmp_path, capsys):
    files = [saved("in.csv", CLEAN_CSV), tmp_path / "out.csv", "--config", ROOT / "serve_config.yaml"]
    status, printed = run_cli(capsys, "batch", *files, *flags)
    assert status == 1
    assert cause in printed
