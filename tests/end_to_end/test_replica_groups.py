"""Parallel layouts, families and scaling, on real vLLM."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import ray

from tests.support.ray_cluster import alive, text_of, wait_for, wait_until_ended
from tests.support.references import TRAINED, Reference

slow = pytest.mark.slow

TUNED = Reference("nemo2-lora-tp2")  # For TRAINED.
FAMILIES = {
    "mistral": "nemo2-mistral-window",
    "mixtral": "nemo2-mixtral-ep2",
    "gemma": "nemo1-gemma-zarr",
    "starcoder2": "nemo2-starcoder2-tp2",
    "qwen2": "nemo2-qwen2",
    "qwen3": "bridge-qwen3",
    "nemotron": "nemo2-nemotron",
}


def model(reference=TRAINED, tp=1, pp=1, **more):
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    return {"checkpoint": str(reference.path), "dtype": "float32", **layout, **more}


def nodes_used(cluster):
    (group,) = cluster.placement_groups()  # The engine asked for none of its own.
    return set(group["bundles_to_node_id"].values())


def free_resources():
    """What is free, except the object store, which is never at rest, and the head's label, which a Converter takes."""
    unsteady = ("object_store_memory", "node:__internal_head__")
    return {name: amount for name, amount in ray.available_resources().items() if name not in unsteady}


def segments_mapped_by(processes):
    """Other tests' engines run beside this one. A semaphore is mapped under a passing name, so it goes by inode."""
    inodes = set()
    for process in processes:
        with suppress(OSError), open(f"/proc/{process.pid}/maps") as maps:
            inodes |= {int(line.split()[4]) for line in maps if "/dev/shm/" in line}
    return {file.name for file in os.scandir("/dev/shm") if file.inode() in inodes} & engine_segments()


def engine_segments():
    """The names of the shared memory segments on this machine, except those of Ray's object store."""
    return {name for name in os.listdir("/dev/shm") if not name.startswith("plasma")}


def a_distant_worker(cluster):
    """A worker on the node that the replica is not on, and the list of the replica and all its workers."""
    (replica,) = cluster.replicas("llama")
    workers = cluster.processes("ray::CpuWorker")
    return next(worker for worker in workers if worker.ppid() != replica.ppid()), [replica, *workers]


@pytest.fixture
def add_node(cluster):
    """Each test has nodes of its own, so that it does not matter which ran before."""
    nodes = []

    def add(cpus):
        nodes.append(cluster.add_node(num_cpus=cpus, num_gpus=0))
        return nodes[-1]

    yield add
    cluster.remove_models()
    cluster.remove_nodes(nodes)


@pytest.fixture
def one_node(add_node):
    add_node(4)


@slow
def test_stages_span_two_nodes_and_the_distant_one_is_watched(cluster, add_node):
    nodes = [add_node(2), add_node(2)]
    cluster.deploy(llama=model(tp=2, pp=2))
    cluster.assert_greedy("llama", TRAINED)
    assert nodes_used(cluster) == {node.node_id for node in nodes}

    # It dies in the middle of a stream, while the engine core waits for it.
    request = {"prompt": TRAINED.expected["prompts"][0]["input_ids"], "max_tokens": 100, "ignore_eos": True}
    undisturbed = cluster.complete("llama", **request).json()["choices"][0]["text"]
    worker, family = a_distant_worker(cluster)
    with cluster.stream("llama", **request) as stream:
        received = [next(stream)]
        worker.kill()
        received += stream
    assert text_of(received) == undisturbed
    assert received[-1] == "[DONE]"
    status = cluster.wait_until("llama", lambda model: model["last_error"])
    assert status["resumed"] == 1
    assert "died" in status["last_error"]
    wait_until_ended(family)

    # It hangs while nothing is being asked.
    worker, family = a_distant_worker(cluster)
    worker.send_signal(signal.SIGSTOP)
    status = cluster.wait_until("llama", lambda model: model["last_error"] != status["last_error"])
    assert "suspended" in status["last_error"]
    wait_until_ended(family)


def assert_a_refused_adapter_harms_nothing(cluster):
    """The workers find its weights cut short. Each of them then has a reply to give, and all must be read."""
    version = wait_for(lambda: cluster.http.get("/v1/models/llama:tuned").json().get("version"), cluster.models)
    (weights,) = cluster.folder.glob(f"cache/v1/adapters/*/versions/{version}/adapter_model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    try:
        refusal = cluster.complete("llama:tuned", "x")
    finally:
        weights.write_bytes(whole)
    assert refusal.status_code == 422, refusal.text
    assert "vLLM could not load the adapter" in refusal.text
    cluster.assert_greedy("llama:tuned", TUNED)
    cluster.assert_greedy("llama", TRAINED)
    assert cluster.behind_ingress("llama", "loaded_adapters") == 1


@pytest.mark.parametrize(
    ("tp", "pp"),
    [pytest.param(1, 1, marks=slow), pytest.param(2, 1, marks=slow), pytest.param(1, 2, marks=slow), (2, 2)],
)
def test_layout_gives_the_reference_tokens_and_a_kill_leaves_nothing(cluster, one_node, tp, pp):
    segments_before = engine_segments()
    cluster.deploy(llama=model(tp=tp, pp=pp, adapters={"tuned": str(TUNED.path)}))
    cluster.assert_greedy("llama", TRAINED)
    assert_a_refused_adapter_harms_nothing(cluster)
    assert len(nodes_used(cluster)) == 1

    (replica,) = cluster.replicas("llama")
    (group,) = cluster.placement_groups()
    workers = cluster.processes("ray::CpuWorker")
    assert len(workers) == (tp * pp if tp * pp > 1 else 0)
    family = [replica, *replica.children(recursive=True), *workers]
    own_segments = segments_mapped_by(family) - segments_before
    if tp > 1:
        assert own_segments
    if (tp, pp) == (1, 2):
        workers[-1].kill()
        cluster.wait_until("llama", lambda model: "A replica was replaced" in (model["last_error"] or ""))
    else:
        replica.kill()
    wait_until_ended(family)
    wait_for(lambda: not own_segments & engine_segments(), lambda: own_segments & engine_segments(), timeout=60)
    wait_for(lambda: group["name"] not in [other["name"] for other in cluster.placement_groups()])


@slow
def test_a_model_scales_from_zero_to_two_and_gives_everything_back(cluster, one_node):
    cluster.deploy()  # The ingress is up, and holds its share.

    def with_every_cpu_free():
        resources = free_resources()
        return resources if resources.get("CPU") == 4 else None

    free = wait_for(with_every_cpu_free)
    scaling = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 2, "downscale_delay_s": 5}
    cluster.deploy(llama=model(autoscaling=scaling))
    cluster.wait_for_phase("llama", "idle")
    scaled = threading.Event()

    def ask():
        for _ in range(2000):
            cluster.assert_greedy("llama", TRAINED)
            if scaled.is_set():
                return

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(ask) for _ in range(8)]
        try:
            cluster.wait_for_replicas("llama", 2)
        finally:
            scaled.set()
        for client in clients:
            client.result()
    cluster.wait_for_replicas("llama", 0)
    wait_for(lambda: free_resources() == free and not cluster.placement_groups(), lambda: (free, free_resources()))
    assert not cluster.processes("VLLM::EngineCore")


@pytest.mark.slow
def test_an_update_cuts_no_stream_and_a_burst_restarts_nothing(cluster, one_node):
    cluster.deploy(llama=model(max_retries=0))  # So that a stream that was cut cannot go on elsewhere.
    cluster.wait_for_replicas("llama", 1)
    (old,) = cluster.replicas("llama")
    prompt = TRAINED.expected["prompts"][0]
    request = {"prompt": prompt["input_ids"], "max_tokens": 450, "ignore_eos": True}

    def stream_until_replaced():
        for _ in range(2000):
            with cluster.stream("llama", stream_options={"include_usage": True}, **request) as stream:
                received = list(stream)
            assert received[-1] == "[DONE]", received[-1]
            assert text_of(received).startswith(prompt["greedy_text"])
            assert received[-2]["usage"]["completion_tokens"] == 450
            if not alive(old):
                return

    with ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(stream_until_replaced) for _ in range(3)]
        cluster.deploy(llama=model(max_retries=0, max_queued_requests=2, engine={"max_num_seqs": 4}))
        for client in clients:
            client.result()
        (new,) = cluster.replicas("llama")
        assert new != old
        burst = list(pool.map(lambda _: cluster.complete("llama", **request), range(32)))
    statuses_and_delays = {(response.status_code, response.headers.get("Retry-After")) for response in burst}
    assert statuses_and_delays == {(200, None), (429, "1")}
    assert cluster.replicas("llama") == [new]


@slow
def test_each_family_gives_its_greedy_tokens(cluster, one_node):
    scaling = {"min_replicas": 0, "downscale_delay_s": 5}
    cluster.deploy(**{family: model(Reference(name), autoscaling=scaling) for family, name in FAMILIES.items()})
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda family: cluster.assert_greedy(family, Reference(FAMILIES[family])), FAMILIES))


@slow
@pytest.mark.parametrize("name", ["bridge-qwen3-moe-ep2", "bridge-nemotron-h-tp2"], ids=["experts", "hybrid"])
def test_experts_and_hybrids_give_their_greedy_tokens_at_tp2(name, cluster, one_node):
    cluster.deploy(served=model(Reference(name), tp=2))
    cluster.assert_greedy("served", Reference(name))


@slow
def test_what_vllm_refuses_reaches_the_client(cluster, one_node):
    cluster.deploy(misspelt=model(engine={"max_num_seq": 4}), cramped=model(engine={"kv_cache_memory_bytes": 1000}))
    assert "Did you mean 'max_num_seqs'" in cluster.complete("misspelt").text
    response = cluster.complete("cramped")
    assert response.status_code == 503
    assert "No available memory for the cache blocks" in response.text
