"""A head and two nodes that cannot see each other's folders. All that they share is a mock S3."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from nemoserve import convert
from nemoserve_ray.model.shard_tasks import run_on_ray
from tests.end_to_end.adapter_requests import INGRESS, assert_greedy_at_once, upload
from tests.end_to_end.batch_runs import Batch
from tests.support.programs import require
from tests.support.ray_cluster import kill_all, wait_for
from tests.support.references import ATLAS, LORA, LORA_TP2, ROOT, ZARR, Reference, contents
from tests.support.retrieval import EMBEDDER, TEXTS, VECTORS, assert_near
from tests.support.rewards import CHAT, STEERLM, recorded_scores
from tests.support.stores import bucket_contents, new_gate, running_s3, writes_among

pytestmark = pytest.mark.slow

CHECKPOINT = "s3://models/m.nemo"
WORKERS = ("first", "second")


@pytest.fixture(scope="module")
def s3_gate():
    return new_gate()


@pytest.fixture(scope="module")
def local_folder(tmp_path_factory):
    """Each node has a folder of its own at this path."""
    return tmp_path_factory.mktemp("local")


@pytest.fixture(scope="module", autouse=True)
def s3(own_environment, s3_gate, local_folder):
    os.environ["NEMOSERVE_NODE_CACHE_DIR"] = str(local_folder / "node")
    with running_s3(s3_gate) as client:
        client.put(str(ZARR.path), CHECKPOINT)
        yield client


@pytest.fixture(scope="module", autouse=True)
def workers(s3, cluster, local_folder):
    """The process of each worker node. Its requests to the store carry its name."""
    require(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "a mount namespace")
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', local_folder]
    command = [*hiding, sys.executable, "-P", Path(__file__).with_name("added_node.py"), cluster.ray_address]
    own = {"HOME": str(local_folder), "RAY_AUTH_TOKEN_PATH": str(Path.home() / ".ray/auth_token")}
    started = []
    try:
        for name in WORKERS:
            started.append(psutil.Popen(command, env=os.environ | own | {"AWS_SDK_UA_APP_ID": name}))
            wait_for(lambda: ray.cluster_resources().get("added") == len(started), timeout=120)
        yield started
    finally:
        kill_all([process for worker in started for process in (worker, *worker.children(recursive=True))])


@pytest.fixture
def requests(s3_gate):
    return s3_gate.watch()


@pytest.fixture
def on_disk(small_shards, tmp_path):
    return contents(convert(ZARR.path, tmp_path / "on-disk"))


def node_of(request):
    name = re.search(r"app/(\w+)", request.user_agent.string)
    return name[1] if name else "head"


def of_shards(requests, method):
    return [
        request
        for request in requests
        if request.method == method and re.search(r"-of-\d+\.safetensors$", request.path)
    ]


def test_convert_deals_the_shards_out_and_gives_the_bytes_of_one_process(cluster, s3, requests, on_disk):
    command = ["-m", "tests.end_to_end.small_shards", "convert", CHECKPOINT, "s3://models/out"]
    subprocess.run([sys.executable, *command, "--address", cluster.ray_address], check=True, cwd=ROOT)
    assert {node_of(request) for request in of_shards(requests, "PUT")} == {"head", *WORKERS}
    assert bucket_contents(s3, "models/out") == on_disk


def test_a_lost_worker_costs_only_its_shard(cluster, s3, s3_gate, on_disk):
    uploads = Counter()

    def kill_the_first_writer_of_shard_2(request):
        for upload_request in of_shards([request], "PUT"):
            number = int(re.search(r"model-(\d+)", upload_request.path)[1])
            uploads[number] += 1
            if number == 2 and uploads[number] == 1:
                sender_of(request).kill()
                return 500
        return None

    def sender_of(request):
        for task in cluster.processes("ray::"):
            with suppress(psutil.NoSuchProcess):
                if request.environ["REMOTE_PORT"] in {link.laddr.port for link in task.net_connections()}:
                    return task
        raise LookupError

    s3_gate.refuse = kill_the_first_writer_of_shard_2
    convert(CHECKPOINT, "s3://models/lost", shard_runner=run_on_ray)
    assert [number for number, count in uploads.items() if count > 1] == [2]
    assert bucket_contents(s3, "models/lost") == on_disk


def test_a_node_that_may_only_read_takes_no_part(s3, s3_gate, on_disk, caplog):
    s3_gate.refuse = lambda request: 403 if request.method == "PUT" and node_of(request) == "first" else None
    convert(CHECKPOINT, "s3://models/without-first", shard_runner=run_on_ray)
    assert caplog.text.count("takes no part in the conversion") == 1
    assert bucket_contents(s3, "models/without-first") == on_disk


def test_nodes_that_cannot_see_the_output_folder_take_no_part(local_folder, requests, on_disk, caplog):
    assert contents(convert(CHECKPOINT, local_folder / "out", shard_runner=run_on_ray)) == on_disk
    assert caplog.text.count("takes no part in the conversion") == len(WORKERS)


def test_a_service_converts_serves_across_both_nodes_and_restarts(cluster, s3_gate, requests, workers, local_folder):
    model = {
        "checkpoint": CHECKPOINT,
        "cache_dir": "s3://models/cache",
        "adapter_dir": "s3://models/adapters",
        "dtype": "float32",
        "pipeline_parallel_size": 2,
        "cpus_per_worker": 1,
    }
    builder = "tests.end_to_end.small_shards:build_model"
    cluster.deploy(ingress=INGRESS, builder=builder, llama=model)
    cluster.wait_for_phase("llama", "ready")
    shards = {request.path for request in of_shards(requests, "PUT")}
    assert {node_of(request) for request in of_shards(requests, "PUT")} == {"head", *WORKERS}
    fetches = sorted((node_of(request), request.path) for request in of_shards(requests, "GET"))
    assert fetches == sorted((name, shard) for name in WORKERS for shard in shards)
    for worker in workers:
        assert len(list(Path(f"/proc/{worker.pid}/root{local_folder}/node").rglob("model-*"))) == len(shards)
    assert list((local_folder / "node").rglob("model-*")) == []

    assert upload(cluster, "one", LORA.path).status_code == 201
    assert upload(cluster, "two", LORA_TP2.path).status_code == 201
    assert_greedy_at_once(cluster, {"llama": ZARR, "llama:one": LORA})

    s3_gate.refuse = lambda request: 500
    assert cluster.complete("llama:two", "Hello").status_code == 503  # No node has fetched it.
    assert_greedy_at_once(cluster, {"llama": ZARR, "llama:one": LORA})
    s3_gate.watch()
    cluster.assert_greedy("llama:two", LORA_TP2)

    cluster.remove_models(ingress=INGRESS)
    requests = s3_gate.watch()
    cluster.deploy(ingress=INGRESS, builder=builder, llama=model)
    cluster.wait_for_phase("llama", "ready")
    assert_greedy_at_once(cluster, {"llama": ZARR, "llama:one": LORA})
    assert [request.path for request in writes_among(requests) if request.path.endswith(".safetensors")] == []
    assert [request.path for request in requests if request.method == "GET" and request.path.endswith(".nemo")] == []
    assert of_shards(requests, "GET") == []
    cluster.remove_models(ingress=INGRESS)


@pytest.fixture
def run_table(cluster, s3, requests, tmp_path):
    """Runs `nemoserve batch` over a table in the bucket, and returns the bytes of its output."""

    def run(name, content, args, *flags):
        files = [f"s3://models/in/{name}", f"s3://models/answered/{name}"]
        s3.pipe(files[0], content)
        batch = Batch(tmp_path, [], m=args | {"cache_dir": "s3://models/cache", "dtype": "float32"})
        batch.files = files
        batch.begin("--address", cluster.ray_address, *flags, RAY_AUTH_MODE=os.environ["RAY_AUTH_MODE"])
        assert batch.exit_status() == 0, batch.printed
        return s3.cat_file(files[1])

    return run


def test_an_adapter_answers_the_chats_of_a_csv(run_table):
    adapter = Reference("atlas-json")
    chats = adapter.expected["chats"]
    csv.writer(table := io.StringIO()).writerows([["chat"], *([json.dumps(chat["messages"])] for chat in chats)])
    args = {"checkpoint": str(ATLAS.path), "adapters": {"json": str(adapter.path)}}
    flags = ["--model", "m:json", "--column", "chat", "--set", "temperature=0"]
    output = run_table("chats.csv", table.getvalue().encode(), args, *flags)
    assert [row["response"] for row in csv.DictReader(io.StringIO(output.decode()))] == [c["answer"] for c in chats]


def test_an_embedder_answers_the_texts_of_a_parquet_file(run_table):
    pq.write_table(pa.table({"prompt": [*TEXTS, None]}), table := io.BytesIO())
    output = run_table("texts.parquet", table.getvalue(), {"checkpoint": str(EMBEDDER.path)}, "--model", "m")
    *rows, empty = pq.read_table(io.BytesIO(output)).to_pylist()
    assert_near([row["response"] for row in rows], VECTORS)
    assert "Its prompt is empty" in empty["error"]


def test_a_reward_model_scores_json_lines(run_table):
    table = json.dumps({"prompt": CHAT}).encode()
    output = run_table("chats.jsonl", table, {"checkpoint": str(STEERLM.path)}, "--model", "m")
    assert_near([json.loads(output)["response"]], recorded_scores(STEERLM)[:1])
