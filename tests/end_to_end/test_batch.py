"""`nemoserve batch` on real Ray Data and vLLM."""

import json
import os
import signal

import pytest
import yaml

from nemoserve import convert
from tests.support.fake_engine import counted
from tests.support.ray_cluster import BIN, Terminal, alive, titled, wait_for
from tests.support.references import ATLAS, TRAINED, Reference
from tests.support.retrieval import EMBEDDER, RERANKER, TEXTS, VECTORS, assert_near, scored

JSON = Reference("atlas-json")
ATLAS_ARGS = {"checkpoint": str(ATLAS.path), "adapters": {"json": str(JSON.path)}}
ON_THE_FAKE_ENGINE = """
import functools, sys
from nemoserve.cli import batching, main
from tests.support.fake_engine import start_fake

batching.run_job = functools.partial(batching.run_job, start_backend=start_fake)
sys.exit(main.main())
"""


class Batch(Terminal):
    program = (BIN / "nemoserve",)

    def __init__(self, folder, requests, **models):
        super().__init__()
        self.folder, self.output = folder, folder / "out.jsonl"
        lines = [{"custom_id": f"id-{n}", "url": url, "body": body} for n, (url, body) in enumerate(requests)]
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        entry = {"import_path": "nemoserve_ray:build_model", "route_prefix": None}
        applications = [entry | {"name": name, "args": args} for name, args in models.items()]
        (folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications}))

    def begin(self, *flags, **environment):
        files = [self.folder / "in.jsonl", self.output, "--config", self.folder / "config.yaml"]
        environment = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'} | environment
        self.start([*self.program, "batch", *files, *flags], self.folder, **environment)

    def done(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def wait_for_more_than(self, count):
        wait_for(lambda: self.done() > count or not alive(self.process))
        assert alive(self.process), self.printed

    def results(self):
        try:
            wait_for(lambda: not alive(self.process), lambda: self.printed)
        finally:
            self.interrupt()
        assert self.process.wait() == 0, self.printed
        return [json.loads(line) for line in self.output.read_text().splitlines()]


class CountingBatch(Batch):
    """No request is known to kill real vLLM, so these run on the fake engine."""

    program = (BIN / "python", "-c", ON_THE_FAKE_ENGINE)

    def __init__(self, folder, prompts):
        requests = [("/v1/completions", {"model": "m", "prompt": prompt}) for prompt in prompts]
        super().__init__(folder, requests, m={"checkpoint": str(ATLAS.path)})


def chats(count):
    """Requests, and the answers that NeMo's own model gave."""
    known = [(name, chat) for name, each in (("atlas", ATLAS), ("atlas:json", JSON)) for chat in each.expected["chats"]]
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
        batch.wait_for_more_than(0)
    finally:
        assert batch.interrupt() == []
    assert ("goes on from here" in batch.printed, "Traceback" in batch.printed) == (True, False), batch.printed
    kept = batch.output.read_text().splitlines()
    assert 0 < len(kept) < 480

    batch.begin(RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S="1")  # The engine takes longer to start, and is waited for.
    *records, refused, unknown = batch.results()
    assert answers(records) == expected
    assert set(kept) < set(batch.output.read_text().splitlines())
    assert f"atlas: {482 - len(kept)} lines in" in batch.printed
    assert "Warning" not in batch.printed
    assert (refused["response"]["status_code"], refused["error"]["line"]) == (400, 481)
    assert "Line 482: There is no adapter 'jsn'. Did you mean 'json'?" in unknown["error"]["message"]


@pytest.mark.slow
def test_killed_workers_and_a_killed_command_change_no_record(tmp_path):
    requests, expected = chats(2000)
    args = ATLAS_ARGS | {"engine": {"max_num_seqs": 8}, "autoscaling": {"max_replicas": 2}}
    batch = Batch(tmp_path, requests, atlas=args)
    batch.begin()
    try:
        batch.wait_for_more_than(0)
        assert [core.nice() for core in titled(batch.process, "VLLM::EngineCore")] == [batch.process.nice()] * 2
        for title in ("VLLM::EngineCore", "ray::MapWorker"):
            victims = titled(batch.process, title)
            for victim in victims:
                victim.kill()
            wait_for(lambda: len(titled(batch.process, "VLLM::EngineCore")) == 2 and not any(map(alive, victims)))  # noqa: B023
            batch.wait_for_more_than(batch.done())
        family = batch.process.children(recursive=True)
        os.kill(batch.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(alive, family)), lambda: [each.cmdline() for each in family if alive(each)])
    finally:
        batch.interrupt()
    assert batch.done() < 2000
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
def test_every_kind_of_line_on_a_given_cluster(tmp_path, cluster):
    cluster.add_node(num_cpus=2, num_gpus=0)
    prompt, pair = TRAINED.expected["prompts"][0], {"model": "reranker", "documents": TEXTS}
    requests = [
        ("/v1/embeddings", {"model": "embedder", "input": TEXTS}),
        ("/v1/completions", {"model": "llama", "prompt": prompt["prompt"], "temperature": 0}),
        ("/v1/score", pair | {"queries": "q"}),
        ("/v1/rerank", pair | {"query": "q"}),
        ("/v1/embeddings", {"model": "llama", "input": "x"}),
    ]
    references = {"embedder": EMBEDDER, "reranker": RERANKER, "llama": TRAINED}
    models = {name: {"checkpoint": str(each.path), "dtype": "float32"} for name, each in references.items()}
    models["llama"]["tensor_parallel_size"] = 2
    batch = Batch(tmp_path, requests, **models)
    batch.begin("--address", cluster.ray_address, RAY_AUTH_MODE=os.environ["RAY_AUTH_MODE"])
    *records, refused = batch.results()
    vectors, completion, scores, ranking = (each["response"]["body"] for each in records)
    expected = scored(
        convert(RERANKER.path, tmp_path / "judged"), [f"question:q \n \n passage:{each}" for each in TEXTS]
    )
    assert_near([each["embedding"] for each in vectors["data"]], VECTORS)
    assert completion["choices"][0]["text"] == prompt["greedy_text"]
    assert_near([each["score"] for each in scores["data"]], expected[:, 0])
    assert ranking["results"][0]["index"] == expected.argmax()
    assert refused["error"]["code"] == "unsupported_task"
    assert not cluster.placement_groups()


@pytest.mark.slow
def test_an_engine_that_cannot_start_stops_the_batch_with_the_cause(tmp_path):
    batch = Batch(tmp_path, chats(1)[0], atlas=ATLAS_ARGS | {"engine": {"max_num_seq": 8}})
    batch.begin()
    assert batch.process.wait() == 1
    assert ("Did you mean 'max_num_seqs'" in batch.printed, "Traceback" in batch.printed, batch.done()) == (
        True,
        False,
        0,
    )


@pytest.mark.slow
def test_a_line_that_kills_the_engine_gets_an_error_and_the_rest_run(tmp_path):
    prompts = ["poison" if n == 40 else "x" for n in range(200)]
    batch = CountingBatch(tmp_path, prompts)
    batch.begin()
    records = batch.results()
    error = records.pop(40)["error"]
    assert (error["code"], error["line"]) == ("engine_failed", 41)
    assert [each["response"]["body"]["choices"][0]["text"] for each in records] == [counted(4)] * 199


@pytest.mark.slow
def test_an_engine_that_always_dies_stops_the_batch_and_blames_no_line(tmp_path):
    batch = CountingBatch(tmp_path, ["poison"] * 32)
    batch.begin()
    assert (batch.process.wait(), batch.done()) == (1, 0), batch.printed
    assert ("keep failing" in batch.printed, "Traceback" in batch.printed) == (True, False), batch.printed


def test_a_batch_runs_on_one_gpu_and_on_a_share_of_one(tmp_path):
    """The GPU is only Ray's count of one, so the engine is the fake."""
    names = ["whole", "share"] * 40
    requests = [("/v1/completions", {"model": name, "prompt": "x"}) for name in names]
    on_cuda = {"checkpoint": str(ATLAS.path), "device": "cuda"}
    batch = Batch(tmp_path, requests, whole=on_cuda, share=on_cuda | {"gpu_fraction": 0.5})
    batch.program = CountingBatch.program
    batch.begin(RAY_OVERRIDE_RESOURCES='{"CPU": 2, "GPU": 1}')
    texts = [record["response"]["body"]["choices"][0]["text"] for record in batch.results()]
    assert texts == [counted(4)] * len(names)
