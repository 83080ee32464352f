"""`nemoserve batch` on real Ray Data and vLLM. Each run of the command starts a Ray of its own."""

import os
import signal

import pytest

from tests.end_to_end.batch_runs import Batch, FakeEngineBatch
from tests.support.fake_engine import counted
from tests.support.ray_cluster import alive, titled, wait_for, wait_until_ended
from tests.support.references import ATLAS, Reference

JSON = Reference("atlas-json")
ATLAS_ARGS = {"checkpoint": str(ATLAS.path), "adapters": {"json": str(JSON.path)}}


def counting_batch(folder, prompts):
    """No request is known to kill real vLLM. The prompt "poison" kills the fake engine."""
    requests = [("/v1/completions", {"model": "m", "prompt": prompt}) for prompt in prompts]
    return FakeEngineBatch(folder, requests, m={"checkpoint": str(ATLAS.path)})


def completion_texts(records):
    return [record["response"]["body"]["choices"][0]["text"] for record in records]


def chats(count):
    """That many chat requests, and for each its id, its model and the answer that NeMo's own model gave."""
    references = {"atlas": ATLAS, "atlas:json": JSON}
    known = [(name, chat) for name, reference in references.items() for chat in reference.expected["chats"]]
    chosen = [known[n % len(known)] for n in range(count)]
    requests = [
        ("/v1/chat/completions", {"model": name, "messages": chat["messages"], "temperature": 0})
        for name, chat in chosen
    ]
    return requests, [(f"id-{n}", name, chat["answer"]) for n, (name, chat) in enumerate(chosen)]


def answers(records):
    bodies = [(record["custom_id"], record["response"]["body"]) for record in records]
    return [(custom_id, body["model"], body["choices"][0]["message"]["content"]) for custom_id, body in bodies]


def test_after_ctrl_c_the_same_command_goes_on(tmp_path):
    requests, expected = chats(480)
    bad = [("/v1/completions", {"model": name, "prompt": "x", "top_p": 7}) for name in ("atlas", "atlas:jsn")]
    batch = Batch(tmp_path, requests + bad, atlas=ATLAS_ARGS | {"engine": {"max_num_seqs": 8}})
    batch.begin()
    try:
        batch.wait_for_more_records_than(0)
    finally:
        assert batch.interrupt() == []
    assert "goes on from here" in batch.printed
    assert "Traceback" not in batch.printed
    kept = batch.output.read_text().splitlines()
    assert 0 < len(kept) < 480

    batch.begin(RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S="1")  # The engine takes longer to start, and is waited for.
    *records, refused, unknown = batch.results()
    assert answers(records) == expected
    assert set(kept) < set(batch.output.read_text().splitlines())
    assert f"atlas: {482 - len(kept)} lines in" in batch.printed
    assert "Warning" not in batch.printed
    assert refused["response"]["status_code"] == 400
    assert refused["error"]["line"] == 481
    assert "Line 482: There is no adapter 'jsn'. Did you mean 'json'?" in unknown["error"]["message"]


@pytest.mark.slow
def test_killed_workers_and_a_killed_command_change_no_record(tmp_path):
    requests, expected = chats(2000)
    args = ATLAS_ARGS | {"engine": {"max_num_seqs": 8}, "autoscaling": {"max_replicas": 2}}
    batch = Batch(tmp_path, requests, atlas=args)
    batch.begin()
    try:
        batch.wait_for_more_records_than(0)
        assert [core.nice() for core in titled(batch.process, "VLLM::EngineCore")] == [batch.process.nice()] * 2
        for title in ("VLLM::EngineCore", "ray::MapWorker"):
            victims = titled(batch.process, title)
            for victim in victims:
                victim.kill()
            wait_until_ended(victims)
            wait_for(lambda: len(titled(batch.process, "VLLM::EngineCore")) == 2)
            batch.wait_for_more_records_than(batch.records_written())
        family = batch.process.children(recursive=True)
        os.kill(batch.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(alive, family)), lambda: [process.cmdline() for process in filter(alive, family)])
    finally:
        batch.interrupt()
    assert batch.records_written() < 2000
    batch.begin()
    records = batch.results()
    assert answers(records) == expected

    batch.begin("--restart")
    undisturbed = batch.results()
    assert "atlas: 2,000 lines in" in batch.printed
    for record in records + undisturbed:
        del record["response"]["body"]["created"]
    assert records == undisturbed


@pytest.mark.slow
def test_an_engine_that_cannot_start_stops_the_batch_with_the_cause(tmp_path):
    requests, _ = chats(1)
    batch = Batch(tmp_path, requests, atlas=ATLAS_ARGS | {"engine": {"max_num_seq": 8}})
    batch.begin()
    assert batch.exit_status() == 1, batch.printed
    assert "Did you mean 'max_num_seqs'" in batch.printed
    assert "Traceback" not in batch.printed
    assert batch.records_written() == 0


@pytest.mark.slow
def test_a_line_that_kills_the_engine_gets_an_error_and_the_rest_run(tmp_path):
    prompts = ["poison" if n == 40 else "x" for n in range(200)]
    batch = counting_batch(tmp_path, prompts)
    batch.begin()
    records = batch.results()
    error = records.pop(40)["error"]
    assert error["code"] == "engine_failed"
    assert error["line"] == 41
    assert completion_texts(records) == [counted(4)] * 199


@pytest.mark.slow
def test_an_engine_that_always_dies_stops_the_batch_and_blames_no_line(tmp_path):
    batch = counting_batch(tmp_path, ["poison"] * 32)
    batch.begin()
    assert batch.exit_status() == 1, batch.printed
    assert batch.records_written() == 0
    assert "keep failing" in batch.printed
    assert "Traceback" not in batch.printed


def test_a_batch_runs_on_one_gpu_and_on_a_share_of_one(tmp_path):
    """The GPU is only Ray's count of one, so the engine is the fake."""
    names = ["whole", "share"] * 40
    requests = [("/v1/completions", {"model": name, "prompt": "x"}) for name in names]
    on_cuda = {"checkpoint": str(ATLAS.path), "device": "cuda"}
    batch = FakeEngineBatch(tmp_path, requests, whole=on_cuda, share=on_cuda | {"gpu_fraction": 0.5})
    batch.begin(RAY_OVERRIDE_RESOURCES='{"CPU": 2, "GPU": 1}')
    assert completion_texts(batch.results()) == [counted(4)] * len(names)
