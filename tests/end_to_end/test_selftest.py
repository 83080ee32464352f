"""`nemoserve selftest` on a cluster that is serving, as it is and with faults put in."""

import json
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray.experimental import internal_kv

from tests.end_to_end.selftest_runs import ALL_PASSED, SABOTAGED, OwnDisk, SelftestRun
from tests.support.fake_engine import counted
from tests.support.installing import installed_wheel
from tests.support.ray_cluster import kill_all, text_of, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def serving(cluster):
    """A cluster whose one CPU is taken by a model, so that the self-test has to wait for another node."""
    cluster.add_node(num_cpus=1)
    cluster.deploy(builder="tests.support.fake_engine:build_model", counter={})
    cluster.wait_for_phase("counter", "ready")
    return cluster


@pytest.fixture
def add_worker(serving, tmp_path):
    """Does what an autoscaler would: it adds a node that shares no disk with the others."""
    disk = OwnDisk(tmp_path / "worker", joins_ray=True)
    started = []
    command = [sys.executable, "-P", Path(__file__).with_name("added_node.py"), serving.ray_address]

    def add():
        started.append(psutil.Popen(disk.command(command)))
        wait_for(lambda: "added" in ray.cluster_resources(), timeout=120)
        return disk

    yield add
    for worker in started:
        kill_all([worker, *worker.children(recursive=True)])
        wait_for(lambda: "added" not in ray.cluster_resources())


def traces_in(cluster):
    """Everything of the kinds that a self-test could leave behind."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {
        "actors": sorted(actor["name"] for actor in actors if actor["namespace"] == "serve"),
        "groups": sorted(group["placement_group_id"] for group in cluster.placement_groups()),
        "notes": sorted(internal_kv._internal_kv_list("", namespace="nemoserve")),
        "folders": sorted(Path("/tmp").glob("selftest-*")),
    }


def test_it_passes_beside_a_service_and_disturbs_nothing(serving, add_worker, tmp_path, tmp_path_factory):
    command = [installed_wheel(tmp_path_factory.getbasetemp()), "selftest", "--address", serving.ray_address, "--json"]
    gate = tmp_path / "gate"
    traces_before = traces_in(serving)
    models_seen = set()
    routes_seen = set()
    readiness_seen = set()

    def look_at_the_service():
        models_seen.add(tuple(serving.models()))
        routes_seen.add(tuple(serving.http.get("/-/routes").json()))
        readiness_seen.add(serving.http.get("/ready").status_code)

    with serving.stream("counter", max_tokens=8, user=str(gate)) as events, SelftestRun(tmp_path, command) as run:
        run.wait(until=lambda: "waiting for resources: a replica needs 0.25 CPU" in run.printed)
        workers_disk = add_worker()
        run.wait(until=look_at_the_service)
        gate.touch()

        assert run.results == ALL_PASSED
        assert run.exit_status == 0
        assert json.loads(run.stdout)["passed"] is True
        assert models_seen == {("counter",)}
        assert routes_seen == {("/",)}
        assert readiness_seen == {200}
        assert text_of(events) == counted(8)
        assert serving.models()["counter"]["resumed"] == 0
        assert traces_in(serving) == traces_before
        assert [path for path in workers_disk.files if "selftest" in path.name] == []


def test_a_broken_adapter_resumption_and_abort_fail_their_own_checks(serving, add_worker, tmp_path):
    add_worker()
    command = [*SABOTAGED, "adapter,resumption,abort", "selftest", "--address", serving.ray_address]
    with SelftestRun(tmp_path, command) as run:
        run.wait()

        assert run.results == ALL_PASSED | dict.fromkeys(("adapter", "resumption", "abort", "batch"), "FAILED")
        assert run.stdout.count("Rounding explains") == 3
        assert "s after the client left" in run.stdout
        assert run.exit_status == 1
