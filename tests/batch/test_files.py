"""A batch's input, output and progress, with no Ray: the records here are made up."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemoserve.batch import lines
from nemoserve.batch.opening import open_journal
from nemoserve.errors import ConfigError, OutputError
from tests.support.references import ROOT, run_cli


def entry(custom_id, **changes):
    return json.dumps({"custom_id": custom_id, "url": "/v1/completions", "body": {"model": "m"}} | changes)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(entry(f"é{n}") for n in range(5)))
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def answer(files, most=None, model="first", restart=False):
    """Answer some pending lines, the last first. Returns the positions of all that were pending."""
    with open_journal(*files, restart=restart) as journal:
        journal.require_same_models({"m": model}, {"m": journal.index.count("records")})
        pending = list(journal.index.pending())
        for line in pending[::-1][:most]:
            journal.append(line.answer_record(200, b"{}"))
        if most is None:
            journal.finish()
    return [line.position for line in pending]


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_batch_goes_on_after_a_torn_record_and_a_resaved_input(files):
    source, output = files
    answer(files, most=3)
    output.write_bytes(output.read_bytes()[:-9])
    source.write_bytes(b"\xef\xbb\xbf\r\n" + source.read_bytes().replace(b"\n", b" \r\n\r\n") + b"\r\n")
    assert answer(files) == [1, 2, 3]
    assert [record["custom_id"] for record in records(output)] == [f"é{n}" for n in range(5)]


def test_a_finished_batch_is_left_as_it_is_with_only_its_progress_beside_it(files):
    output = files[1]
    answer(files, most=3)
    answer(files)
    whole = output.read_bytes()
    assert answer(files) == []
    assert output.read_bytes() == whole
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.progress"]


def test_a_changed_model_is_refused_and_nothing_is_lost(files):
    output = files[1]
    answer(files, most=2)
    kept = output.read_bytes()
    with pytest.raises(OutputError, match="'m' or its settings have changed since it gave 2"):
        answer(files, model="second")
    assert output.read_bytes() == kept


def test_a_changed_input_is_refused_until_the_batch_is_restarted(files):
    source, output = files
    answer(files, most=2)
    kept = output.read_bytes()
    source.write_text(source.read_text().replace("/v1/completions", "/v1/embeddings", 1))
    with pytest.raises(OutputError, match=r"in\.jsonl has changed.*--restart"):
        answer(files)
    assert output.read_bytes() == kept
    assert len(answer(files, restart=True)) == 5
    assert len(records(output)) == 5


def test_a_second_run_on_one_output_is_refused(files):
    with open_journal(*files, restart=False), pytest.raises(OutputError, match="Another batch"):
        answer(files)


def test_the_input_cannot_be_the_output(files):
    source = files[0]
    with pytest.raises(OutputError, match="is the input"):
        answer((source, source), restart=True)


def test_an_output_that_no_batch_wrote_is_left_alone(files):
    output = files[1]
    output.write_text("mine\n")
    with pytest.raises(OutputError, match="no batch's progress"):
        answer(files)
    assert output.read_text() == "mine\n"


def test_each_bad_line_gets_a_record_with_its_number(files, capsys, monkeypatch):
    source, output = files
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 1000)
    causes = {
        "{": "not valid JSON",
        "[]": "`custom_id`",
        entry("a", url="/v1/embedings"): "Did you mean '/v1/embeddings'",
        entry("a"): "that of line 5",
        entry("b", method="get"): "must be POST",
        entry("c", body={}): "names a `model`",
        entry("d", body={"model": "m", "stream": True}): "`stream`",
        entry("x" * 3000): "above the limit",
        entry("e", url=" /V1/Completions", body={"model": "atlass"}): "Did you mean 'atlas'",
    }
    source.write_text("\n\n".join(causes))
    status, printed = run_cli(capsys, "batch", source, output, "--config", ROOT / "serve_config.yaml")
    assert status == 0
    assert "9 records, of which 9 are errors" in printed
    for index, (record, cause) in enumerate(zip(records(output), causes.values(), strict=True)):
        assert record["error"]["message"].startswith(f"Line {2 * index + 1}: ")
        assert cause in record["error"]["message"]
    assert [record["custom_id"] for record in records(output)] == [None, None, "a", None, "b", "c", "d", None, "e"]


def parquet():
    file = io.BytesIO()
    pq.write_table(pa.table({"prompt": ["Hello"]}), file)
    return file.getvalue()


def tar(content):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        member = tarfile.TarInfo("in.jsonl")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


REQUESTS = [entry("a"), entry("b"), entry("c")]
NOT_BATCHES = {
    "nothing": (b"", "is empty"),
    "blank lines": (b"\xef\xbb\xbf\r\n\n", "is empty"),
    "CSV": (b"custom_id,prompt\r\na,Hello\r\n", "CSV"),
    "TSV": (b"custom_id\tprompt\na\tHello\n", "CSV"),
    "Parquet": (parquet(), "Parquet"),
    "gzip": (gzip.compress("\n".join(REQUESTS).encode(), compresslevel=0), "gzip"),
    "tar": (tar("\n".join(REQUESTS).encode()), "tar archive"),
    "UTF-16": ("\r\n".join(REQUESTS).encode("utf-16"), "UTF-16"),
    "UTF-16 with no BOM": ("\n".join(REQUESTS).encode("utf-16-be"), "UTF-16"),
    "other rows": (b'{"prompt": "a, b"}\n{"prompt": "c"}\n', "no request. Line 1: .*`custom_id`"),
    "CR alone": ("\r".join(REQUESTS).encode(), "CR alone"),
    "an array on one line": (f"[{', '.join(REQUESTS)}]".encode(), "one JSON array"),
    "an array, an element a line": ("[\n{}\n]".format(",\n".join(REQUESTS)).encode(), "one JSON array"),
    "an indented array": (json.dumps(list(map(json.loads, REQUESTS)), indent=2).encode(), "one JSON array"),
}


@pytest.mark.parametrize("kind", NOT_BATCHES)
def test_an_input_that_is_no_batch_is_refused_by_what_it_is_and_nothing_is_lost(kind, files):
    source, output = files
    answer(files)
    kept = output.read_bytes()
    content, cause = NOT_BATCHES[kind]
    source.write_bytes(content)
    with pytest.raises(ConfigError, match=rf"in\.jsonl .*{cause}"):
        answer(files, restart=True)
    assert output.read_bytes() == kept


def test_the_command_fails_on_such_an_input(files, capsys):
    source, output = files
    source.write_text("custom_id,prompt\na,Hello\n")
    assert run_cli(capsys, "batch", source, output, "--config", ROOT / "serve_config.yaml")[0] == 1
    assert not output.exists()


@pytest.mark.parametrize("first", ["custom_id,prompt", "[1, 2]", "[note"])
def test_a_bad_first_line_does_not_condemn_the_file(first, files):
    files[0].write_text("\n".join([first, *REQUESTS]))
    assert answer(files) == [1, 2, 3, 4]


def test_an_address_is_not_made_into_a_local_output(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="pass it as text"):
        answer((files[0], Path("s3://bucket/out.jsonl")))


def test_the_progress_of_the_first_release_goes_on(files):
    output = files[1]
    output.write_bytes(b'{"id":"batch_req_2","custom_id":"x","response":{},"error":null}\n')
    digest = "113cdfaea5b39dff5dcf7d4987b5fa368875ccedec4e958ae3924dc20a8a47ed"  # As that release wrote it.
    state = {"format_version": 1, "input": digest, "models": {"m": "first"}}
    output.with_suffix(".jsonl.progress").write_text(json.dumps(state))
    assert answer(files) == [1, 3, 4, 5]
