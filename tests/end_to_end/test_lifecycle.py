"""Placement, failures, scaling and updates on a real Ray cluster with logical devices and the counting engine.

Each test deploys models under names of its own, which removes those of the test before. A test that changes the nodes
or the ingress has a fixture that puts them back.
"""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import psutil
import pytest
import ray

from tests.support.fake_engine import counted
from tests.support.ray_cluster import (
    alive,
    free_port,
    janitors_of,
    kill_all,
    listening,
    text_of,
    wait_for,
    wait_until_ended,
)
from tests.support.references import ATLAS, ZARR, Reference, run_cli

pytestmark = pytest.mark.slow

FAKE = "tests.support.fake_engine:build_model"
FALLBACK_PROXY = "http://127.0.0.1:8500"  # HAProxy sends requests there until it has found the ingress healthy.
INGRESS_HTTP_PORTS = range(30_000, 31_500)
QUICK = {"look_back_period_s": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}


@pytest.fixture(scope="module", autouse=True)
def nodes(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        cluster.add_node(num_cpus=3, num_gpus=3, resources={"accelerator_type:H100": 1})
        cluster.add_node(num_cpus=0, num_gpus=3, resources={"accelerator_type:H100": 1, "neuron_cores": 2})


def describe(cluster, name):
    """What the fake engine knows of its replica: its process, its options, its devices and its placement group."""
    response = cluster.http.post("/tokenize", json={"model": name})
    assert response.status_code == 200, response.text
    return response.json()


def answer(cluster, name, **fields):
    response = cluster.complete(name, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def status(cluster):
    return cluster.http.get("/status").json()


def wait_for_error(cluster, name, words):
    return cluster.wait_until(name, lambda model: words in (model["last_error"] or ""))


def ingresses(cluster):
    return cluster.processes("ray::ServeReplica:nemoserve")


@pytest.fixture
def running_ingress(cluster):
    if not cluster.http_is_up():
        cluster.deploy()


def test_placement_on_gpus_and_neuron(cluster, capsys):
    group = {"device": "cuda", "tensor_parallel_size": 2, "pipeline_parallel_size": 2, "accelerator_type": "H100"}
    cluster.deploy(
        builder=FAKE, group=group | {"quantization": "fp8"}, trainium={"device": "neuron", "tensor_parallel_size": 2}
    )
    facts = describe(cluster, "group")
    assert [bundle["GPU"] for bundle in facts["bundles"].values()] == [2, 2]
    assert len(set(facts["nodes"].values())) == 2
    assert facts["options"]["quantization"] == "fp8"
    assert facts["options"]["tensor_parallel_size"] == 2
    assert facts["options"]["pipeline_parallel_size"] == 2
    neuron = describe(cluster, "trainium")
    assert neuron["devices"]["NEURON_VISIBLE_DEVICES"] == "0,1"
    assert "NEURON_RT_VISIBLE_CORES" not in neuron["devices"]

    # One GPU is left on each node: enough for models that share, but not for two workers together.
    small = {"device": "cuda", "gpu_fraction": 0.3}
    cluster.deploy(
        keep=True, builder=FAKE, small=small, pair={"device": "cuda", "tensor_parallel_size": 2, "max_wait_s": 1}
    )
    assert describe(cluster, "small")["options"]["gpu_memory_utilization"] == 0.27
    waiting = cluster.wait_for_phase("pair", "waiting_for_resources")
    assert waiting["resources"]["needed"] == {"GPU": 2}
    cluster.wait_until("pair", lambda model: model["resources"]["available"] == {"GPU": 1.7})
    refusal = cluster.complete("pair")
    assert refusal.status_code == 503
    assert "Retry-After" in refusal.headers
    assert "needs 2 GPU on one node" in refusal.text
    assert "needs 2 GPU on one node" in run_cli(capsys, "status", "--url", cluster.url)[1]
    assert cluster.http.get("/ready").status_code == 503

    cluster.deploy(builder=FAKE, pair=cluster.applications["pair"]["args"])
    cluster.wait_for_phase("pair", "ready")
    assert describe(cluster, "pair")["options"]["distributed_executor_backend"] == "ray"
    wait_for(lambda: len(cluster.placement_groups()) == 1)


def test_a_model_that_cannot_start_says_why_and_harms_no_other(cluster, tmp_path):
    (tmp_path / "cut.nemo").write_bytes(ATLAS.path.read_bytes()[:100_000])
    causes = {
        "cut": ({"checkpoint": str(tmp_path / "cut.nemo")}, "truncated"),
        "unfetched": (
            {"checkpoint": "hf://no-such-org/model", "autoscaling": {"min_replicas": 0}},
            "no-such-org/model",
        ),
        "uneven": ({"tensor_parallel_size": 3}, "4 attention heads"),
        "crashing": ({"engine": {"fail": "out of memory"}}, "out of memory"),
    }
    unseen = {"cache_dir": str(tmp_path / "cache"), "autoscaling": {"min_replicas": 0}}
    cluster.deploy(builder=FAKE, good={}, unseen=unseen, **{name: args for name, (args, _) in causes.items()})
    for name, (_, cause) in causes.items():
        response = cluster.complete(name)
        assert response.status_code == 503
        assert cause in response.json()["error"]["message"]
        assert "Traceback" not in response.text
    cluster.wait_for_phase("unseen", "idle")
    shutil.rmtree(tmp_path / "cache")
    message = cluster.complete("unseen").json()["error"]["message"]
    for part in ("The node", str(tmp_path / "cache"), "every node mounts"):
        assert part in message
    assert answer(cluster, "good") == counted(4)
    assert cluster.http.get("/health").status_code == 200
    assert cluster.http.get("/ready").status_code == 503


def test_a_model_scales_from_zero_sheds_a_burst_and_scales_back(cluster, tmp_path):
    scaling = {"min_replicas": 0, "max_replicas": 2, **QUICK}
    cluster.deploy(
        builder=FAKE, elastic={"autoscaling": scaling, "engine": {"max_num_seqs": 2}, "max_queued_requests": 3}
    )
    cluster.wait_for_phase("elastic", "idle")
    wait_for(lambda: not cluster.placement_groups())
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(answer, cluster, "elastic", user=str(gate)) for _ in range(3)]
        cluster.wait_for_replicas("elastic", 2)
        replicas = cluster.replicas("elastic")
        waiting += [pool.submit(answer, cluster, "elastic", user=str(gate)) for _ in range(4)]
        cluster.wait_until("elastic", lambda model: model["in_flight"] == 7 and model["queued"] == 3)
        shed = [cluster.complete("elastic") for _ in range(50)]
        assert {response.status_code for response in shed} == {429}
        assert {response.headers["Retry-After"] for response in shed} == {"1"}
        assert all(map(alive, replicas))
        gate.touch()
        assert [request.result() for request in waiting] == [counted(4)] * 7
    cluster.wait_for_replicas("elastic", 0)
    wait_for(lambda: ray.available_resources().get("CPU") == 3 and not cluster.placement_groups())


def test_updates_cut_no_stream_and_broken_ones_leave_the_old_version_serving(cluster, tmp_path):
    cluster.deploy(builder=FAKE, changing={}, bystander={})
    old = describe(cluster, "changing")
    bystander = describe(cluster, "bystander")
    wait_for(lambda: len(cluster.placement_groups()) == 2)

    # With a device to spare, the old replica serves until the new one is ready, and then finishes its stream.
    with cluster.stream("changing", max_tokens=8, user=str(tmp_path / "gate")) as stream:
        received = [next(stream)]
        cluster.deploy(keep=True, builder=FAKE, changing={"checkpoint": str(ZARR.path)})

        def replaced():
            assert cluster.models()["changing"]["phase"] == "ready"
            return describe(cluster, "changing")["options"]["model"] != old["options"]["model"]

        wait_for(replaced)
        cluster.wait_until("changing", lambda model: model["replicas"]["stopping"] == 1)
        (tmp_path / "gate").touch()
        received += stream
    assert text_of(received) == counted(8)
    assert received[-1] == "[DONE]"
    cluster.wait_for_replicas("changing", 1)

    # A broken update leaves the old version serving, and even replaced when it dies.
    good = describe(cluster, "changing")
    cluster.deploy(keep=True, builder=FAKE, changing={"checkpoint": str(tmp_path / "absent.nemo")})
    assert wait_for_error(cluster, "changing", "absent.nemo")["phase"] == "ready"
    cluster.replicas("changing")[0].kill()
    assert describe(cluster, "changing")["options"] == good["options"]

    # So does one whose engine cannot start.
    cluster.deploy(keep=True, builder=FAKE, changing={"engine": {"fail": "a bad option"}})
    assert wait_for_error(cluster, "changing", "a bad option")["phase"] == "ready"
    assert describe(cluster, "changing")["options"] == good["options"]

    # With no room beside the old replica, it goes first.
    cluster.deploy(keep=True, builder=FAKE, changing={"cpus_per_worker": 2})
    wait_for(lambda: describe(cluster, "changing")["bundles"] == {"0": {"CPU": 2}})
    assert describe(cluster, "bystander")["pid"] == bystander["pid"]


@pytest.fixture
def l4_nodes(cluster):
    """Two further nodes with one GPU each, by the process id of their raylet."""
    nodes = [cluster.add_node(num_cpus=0, num_gpus=1, resources={"accelerator_type:L4": 1}) for _ in range(2)]
    yield {node.all_processes["raylet"][0].process.pid: node for node in nodes}
    cluster.remove_models()
    cluster.remove_nodes(nodes)


@pytest.mark.parametrize("power", ["on", "off"])
def test_losing_a_converter_or_a_node_fails_no_request(cluster, l4_nodes, tmp_path, power):
    name = f"pair-{power}"
    args = {"device": "cuda", "accelerator_type": "L4", "autoscaling": {"min_replicas": 2}}
    cluster.deploy(builder=FAKE, **{name: args})
    cluster.wait_for_replicas(name, 2)
    (converter,) = cluster.processes(f"ray::ServeReplica:{name}:Converter")
    converter.kill()
    assert answer(cluster, name) == counted(4)

    with cluster.stream(name, max_tokens=8, user=str(tmp_path / "gate")) as stream:
        received = [next(stream)]
        replica = psutil.Process(received[0]["pid"])
        raylet = replica.parent()
        if power == "off":  # Its connections stay open and silent, and nothing on it cleans up.
            for janitor in janitors_of([replica]):
                janitor.kill()
            raylet.suspend()
            replica.suspend()
        else:
            cluster.nodes.remove_node(l4_nodes[raylet.pid], allow_graceful=False)
            wait_until_ended([replica])
        (tmp_path / "gate").touch()
        received += stream
    if power == "off":
        assert alive(replica)
        replica.kill()
        cluster.nodes.remove_node(l4_nodes[raylet.pid], allow_graceful=False)
    assert text_of(received) == counted(8)
    assert received[-1] == "[DONE]"
    assert received[-2]["pid"] != replica.pid
    assert len({event["created"] for event in received[:-1]}) == 1
    assert cluster.wait_until(name, lambda model: model["resources"])["phase"] == "ready"


def test_large_bodies_pass_both_ways(cluster):
    cluster.deploy(builder=FAKE, large={})
    response = cluster.complete("large", "x" * 6_000_000, max_tokens=800_000)
    assert response.json()["choices"][0]["text"] == counted(800_000)


@pytest.fixture
def default_ingress_afterwards(cluster):
    """For a test that gives the ingress other `args`, so that the next one does not begin amid its replacement."""
    yield
    changed = ingresses(cluster)
    cluster.deploy()
    wait_until_ended(changed)
    wait_for(lambda: len(ingresses(cluster)) == 1 and cluster.http_is_up())


@pytest.mark.usefixtures("default_ingress_afterwards")
def test_the_ingress_scales_out_with_load_and_in_again(cluster, tmp_path):
    scaling = {"max_replicas": 2, "target_ongoing_requests": 2, **QUICK}
    cluster.deploy(builder=FAKE, ingress={"args": {"autoscaling": scaling}}, busy={})
    cluster.wait_for_replicas("busy", 1)
    wait_for(lambda: len(ingresses(cluster)) == 1)
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(answer, cluster, "busy", user=str(tmp_path / "gate")) for _ in range(8)]
        try:
            cluster.wait_until("busy", lambda model: model["in_flight"] > 0)
            wait_for(lambda: len(ingresses(cluster)) == 2 and status(cluster)["ingress_replicas"] == 2)
            # HAProxy sends these to the new one, which holds nothing itself.
            wait_for(lambda: {cluster.models()["busy"]["in_flight"] for _ in range(10)} == {8}, cluster.models, 60)
        finally:
            (tmp_path / "gate").touch()
        assert [request.result() for request in waiting] == [counted(4)] * 8
    wait_for(lambda: len(ingresses(cluster)) == 1)
    assert answer(cluster, "busy") == counted(4)


@pytest.mark.usefixtures("default_ingress_afterwards")
def test_either_ingress_wakes_a_model_and_one_goes_on_when_the_leader_is_killed(cluster):
    two = {"args": {"autoscaling": {"min_replicas": 2}}}
    asleep = {"autoscaling": {"min_replicas": 0}}
    cluster.deploy(builder=FAKE, ingress=two, first=asleep, second=asleep)
    wait_for(lambda: len(ingresses(cluster)) == 2 and status(cluster)["ingress_replicas"] == 2)

    def ask(ingress, model):
        (port,) = wait_for(lambda: [port for _, port in listening(ingress) if port in INGRESS_HTTP_PORTS])
        url = f"http://127.0.0.1:{port}/v1/completions"
        wait_for(lambda: cluster.http.post(url, json={"model": model}).status_code == 200)

    for ingress, model in zip(ingresses(cluster), ("first", "second"), strict=True):
        ask(ingress, model)
    for index, victim in enumerate(ingresses(cluster)):  # One of the two leads when it is killed.
        (survivor,) = set(ingresses(cluster)) - {victim}
        victim.kill()
        cluster.deploy(builder=FAKE, ingress=two, **{f"later-{index}": asleep})
        ask(survivor, f"later-{index}")
        wait_for(lambda: len(ingresses(cluster)) == 2 and status(cluster)["ingress_replicas"] == 2)


def test_the_base_is_answered_while_requests_wait_for_a_slot_and_scaling_counts_them(cluster, tmp_path):
    adapters = {name: str(Reference(f"atlas-{name}").path) for name in ("json", "pirate")}
    # Two requests fit into a replica. Only if the six in the ingress count too does the load pass the target.
    scaling = {"max_replicas": 2, "target_ongoing_requests": 6, **QUICK}
    engine = {"max_num_seqs": 2, "max_loras": 1}
    cluster.deploy(builder=FAKE, slots={"adapters": adapters, "engine": engine, "autoscaling": scaling})
    for name in adapters:
        answer(cluster, f"slots:{name}")
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(9) as pool:
        try:
            waiting = [pool.submit(answer, cluster, f"slots:{name}", user=str(gate)) for name in list(adapters) * 4]
            cluster.wait_until("slots", lambda model: model["in_flight"] == 8)
            assert pool.submit(answer, cluster, "slots").result(60) == counted(4)
            wait_for(lambda: cluster.models()["slots"]["replicas"]["target"] == 2, cluster.models, 60)
        finally:
            gate.touch()
        assert [request.result() for request in waiting] == [counted(4)] * 8


def test_while_the_controller_is_silent_replicas_serve_and_waits_end(cluster):
    asleep = {"autoscaling": {"min_replicas": 0}, "max_wait_s": 1}
    cluster.deploy(builder=FAKE, unasked={"max_wait_s": 1}, asleep=asleep)
    cluster.wait_for_replicas("unasked", 1)
    cluster.wait_for_phase("asleep", "idle")
    (controller,) = cluster.processes("ray::ServeController")

    def complete(name):
        return cluster.http.post("/v1/completions", json={"model": name}, timeout=60)

    controller.suspend()
    try:
        assert complete("unasked").status_code == 200
        assert "max_wait_s" in complete("asleep").json()["error"]["message"]
        wait_for(lambda: status(cluster)["stale"], timeout=60)
        cluster.replicas("unasked")[0].kill()
        wait_for(lambda: "controller does not answer" in complete("unasked").text, timeout=60)
    finally:
        controller.resume()
    wait_for(lambda: not status(cluster)["stale"])
    cluster.wait_for_phase("unasked", "ready")


@pytest.mark.parametrize("header", ["X-Request-Id", "X-Request-Timeout-Seconds", "serve_multiplexed_model_id"])
@pytest.mark.usefixtures("running_ingress")
def test_a_header_that_is_not_utf8_is_dropped(cluster, header):
    def answers_at(url):
        with contextlib.suppress(httpx.TransportError):
            return cluster.http.get(f"{url}/v1/models").status_code == 200
        return False

    for url in (cluster.url, FALLBACK_PROXY):
        wait_for(partial(answers_at, url), timeout=120)
        response = cluster.http.get(f"{url}/v1/models", headers={header: b"caf\xe9"})
        assert response.status_code == 200
        assert response.headers["x-request-id"].isascii()


@pytest.mark.usefixtures("running_ingress")
def test_a_killed_haproxy_is_replaced(cluster):
    (manager,) = cluster.processes("ray::HAProxyManager")

    def manager_was_given_up():
        # Each time anew: just after a deploy, a reload may start another HAProxy under the same manager.
        with contextlib.suppress(psutil.NoSuchProcess):
            kill_all(manager.children())
        return not alive(manager)

    wait_for(manager_was_given_up)
    wait_for(cluster.http_is_up)


def test_a_request_that_kills_replicas_is_given_up(cluster):
    cluster.deploy(builder=FAKE, trio={"autoscaling": {"min_replicas": 3}})
    cluster.wait_for_replicas("trio", 3)
    replicas = cluster.replicas("trio")
    response = cluster.complete("trio", "poison")
    assert response.status_code == 503
    assert response.json()["error"]["code"] == "replica_lost"
    assert any(map(alive, replicas))
    assert answer(cluster, "trio") == counted(4)


def test_a_source_that_is_down_is_waited_for(cluster):
    import s3fs
    from moto.server import ThreadedMotoServer

    port = free_port()
    cluster.deploy()
    credentials = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    environment = credentials | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_MAX_ATTEMPTS": "1"}
    bucket = "down-at-first"
    args = {"checkpoint": f"s3://{bucket}/atlas.nemo", "cache_dir": str(cluster.folder / "cache")}
    remote = {
        "name": "remote",
        "import_path": FAKE,
        "route_prefix": None,
        "args": args,
        "runtime_env": {"env_vars": environment},
    }

    # The store keeps its objects while it is down, since moto holds them in this process.
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    store = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=environment["AWS_ENDPOINT_URL"])
    store.mkdir(bucket)
    store.put(str(ATLAS.path), f"{bucket}/atlas.nemo")
    server.stop()
    server._server.server_close()

    cluster.applications["remote"] = remote
    cluster.deploy(keep=True)
    response = cluster.complete("remote")
    assert response.status_code == 503
    assert "keeps trying" in response.text
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        cluster.wait_for_phase("remote", "ready")
    finally:
        store.rm(bucket, recursive=True)
        server.stop()
    assert answer(cluster, "remote") == counted(4)


def test_an_applications_runtime_env_reaches_its_replicas(cluster):
    cluster.deploy()
    cluster.applications["with-env"] = {
        "name": "with-env",
        "import_path": FAKE,
        "route_prefix": None,
        "args": {"checkpoint": str(ATLAS.path), "cache_dir": str(cluster.folder / "cache")},
        "runtime_env": {"env_vars": {"TEAM": "search"}},
    }
    cluster.deploy(keep=True)
    cluster.wait_for_phase("with-env", "ready")
    assert describe(cluster, "with-env")["team"] == "search"
