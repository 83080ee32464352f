"""Each kind of edit goes through `nemoserve manifest` and KubeRay's rules, and must end as the manual's table says."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.kubernetes import kuberay
from tests.kubernetes.manifests import cluster_of, config_of, groups_of, manifest, write_config
from tests.support.ray_cluster import wait_for
from tests.support.references import ROOT

PAGE = (ROOT / "docs/kubernetes.md").read_text()
TP8 = {"tensor_parallel_size": 8}
RUNNING = {"a": {"autoscaling": {"min_replicas": 2}}, "b": TP8, "c": TP8}
CONTROLLER = {"controller_options": {"runtime_env": {"env_vars": {"RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "60"}}}}

# A row of the table, and edits of that kind: new `args` by model (None removes it), `ingress`, `top` and `flags`.
EDITS = {
    "A model's `checkpoint`, `engine`, `adapters` or other `args`": [
        {"a": RUNNING["a"] | {"checkpoint": "/checkpoints/new.nemo"}},
        {"b": TP8 | {"engine": {"max_num_seqs": 8}}},
        {"b": TP8 | {"adapters": {"x": "/adapters/x.nemo"}}},
    ],
    "A model's `autoscaling`, up or down": [
        {"a": {"autoscaling": {"min_replicas": 5, "max_replicas": 40}}},
        {"a": {"autoscaling": {"min_replicas": 0}}},
    ],
    "A model's `drain_timeout_s`, up to 1,140": [
        {"b": TP8 | {"drain_timeout_s": 1140}},
        {name: args | {"drain_timeout_s": 5} for name, args in RUNNING.items()},
    ],
    "A model's TP, PP, `gpu_fraction`, `device` or `accelerator_type`": [
        {"a": {"tensor_parallel_size": 2}},
        {"a": TP8},
        {"b": TP8 | {"pipeline_parallel_size": 2}},
        {"a": {"gpu_fraction": 0.5}},
        {"a": {"device": "cpu"}},
        {"b": TP8 | {"accelerator_type": "A100"}},
    ],
    "A model is added": [{"d": {}}, {"d": TP8}, {"d": {"tensor_parallel_size": 2}}, {"d": {"device": "cpu"}}],
    "A model is removed": [{"a": None}, {"b": None}, {"b": None, "c": None}],
    "The ingress's `args`, `on_head` too": [
        {"ingress": {"args": {"limits": {"max_n": 4}}}},
        {"ingress": {"args": {"on_head": False}}},
    ],
    "The longest `drain_timeout_s` passes 1,140, or a further 1,200": [{"b": TP8 | {"drain_timeout_s": 1141}}],
    "`http_options`, `grpc_options`, `controller_options` or `tracing_config`": [
        {"top": {"http_options": {"request_timeout_s": 30}}},
        {"top": {"grpc_options": {"request_timeout_s": 30}}},
        {"top": CONTROLLER},
        {"top": {"tracing_config": {"enabled": True}}},
    ],
    "`--image`, `--toleration`, or another flag for the pods": [
        {"flags": flags.split()}
        for flags in (
            "--image nemoserve:next",
            "--toleration pool=llm",
            "--node-selector pool=llm",
            "--resource memory=300Gi",
            "--volume data:/data",
            "--secret hub",
            "--keys-secret other",
            "--service-account reader",
            "--redis redis:6379",
        )
    ],
}


def table():
    rows = re.search(r"^\| Edit \|.*\n\|[-|]+\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1]
    cells = [[cell.strip() for cell in row.strip("|").split("|")] for row in rows.splitlines()]
    return {edit: rest for edit, *rest in cells}


def before_and_after(folder, edit, *flags, deployed=True):
    running = manifest(write_config(folder, **RUNNING), *flags)
    (folder / "deployed.yaml").write_text(yaml.safe_dump(running))
    entries = {name: args for name, args in (RUNNING | edit).items() if args is not None}
    flags = [*flags, *entries.pop("flags", []), *(["--deployed", folder / "deployed.yaml"] if deployed else [])]
    return running, manifest(write_config(folder, **entries), *flags)


def has_arrived(outcome, applied):
    """`replicas` is only where a group starts. From then on it is the autoscaler's."""

    def settings(cluster):
        return cluster | {"workerGroupSpecs": [group | {"replicas": None} for group in cluster["workerGroupSpecs"]]}

    return outcome.config == config_of(applied) and settings(outcome.cluster) == settings(cluster_of(applied))


def who_restarts(outcome, edit):
    if outcome.second_cluster:
        return "everything"
    if not outcome.restarted:
        return "nothing"
    if outcome.restarted == {"nemoserve"}:
        return "the ingress"
    return "that model" if outcome.restarted == edit.keys() else f"others too: {outcome.restarted}"


def test_the_table_has_a_row_for_each_kind_of_edit():
    assert list(table()) == list(EDITS)


@pytest.mark.parametrize(("row", "edit"), [(row, edit) for row, edits in EDITS.items() for edit in edits], ids=str)
def test_an_edit_does_what_the_table_says(tmp_path, row, edit):
    restarts, second_cluster, arrives_in_place = table()[row]
    running, applied = before_and_after(tmp_path, edit)
    outcome = kuberay.apply(running, applied)
    assert has_arrived(outcome, applied)
    assert who_restarts(outcome, edit) == restarts
    assert ("yes" if outcome.second_cluster else "no") == second_cluster

    running, applied = before_and_after(tmp_path, edit, "--in-place")
    in_place = has_arrived(kuberay.apply(running, applied), applied)
    assert ("arrives" if in_place else "needs the patch") == arrives_in_place


@pytest.mark.parametrize(
    ("edit", "second_cluster"),
    [({"d": {"device": "cpu"}}, False), ({"d": {"tensor_parallel_size": 2}}, False), ({"a": None}, True)],
    ids=str,
)
def test_without_deployed_the_groups_follow_the_configs_order(tmp_path, edit, second_cluster):
    running, applied = before_and_after(tmp_path, edit, deployed=False)
    assert kuberay.apply(running, applied).second_cluster == second_cluster


def test_a_group_that_lost_its_models_keeps_its_place_and_no_pod(tmp_path):
    _, without_a = before_and_after(tmp_path, {"a": None})
    (tmp_path / "deployed.yaml").write_text(yaml.safe_dump(without_a))
    later = manifest(write_config(tmp_path, b=TP8, d={"device": "cpu"}), "--deployed", tmp_path / "deployed.yaml")
    pods = [(name, group["replicas"], group["minReplicas"]) for name, group in groups_of(later).items()]
    assert pods == [("cuda-1", 0, 0), ("cuda-8", 1, 0), ("cpu-1-for-1", 1, 0)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_deployed_is_read_as_windows_saves_it(tmp_path, encoding):
    running = manifest(write_config(tmp_path, **RUNNING))
    (tmp_path / "deployed.yaml").write_text(yaml.safe_dump(running), encoding=encoding, newline="\r\n")
    later = manifest(write_config(tmp_path, b=TP8), "--deployed", tmp_path / "deployed.yaml")
    assert list(groups_of(later)) == ["cuda-1", "cuda-8"]


def test_deployed_may_be_a_manifest_that_records_no_groups(tmp_path):
    config = write_config(tmp_path, **RUNNING)
    (tmp_path / "deployed.yaml").write_text(yaml.safe_dump(manifest(config) | {"metadata": {"name": "nemoserve"}}))
    assert manifest(config, "--deployed", tmp_path / "deployed.yaml") == manifest(config)


def ray_cluster_definition():
    """A RayCluster's spec has the schema of a RayService's `rayClusterConfig`, so it is cut from that CRD."""
    (source,) = Path(os.environ["KUBERAY_CRDS"]).glob("*rayservices*")
    service = yaml.load(source.read_text(), yaml.CSafeLoader)
    (version,) = (each for each in service["spec"]["versions"] if each["name"] == "v1")
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["rayClusterConfig"]
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": service["apiVersion"],
        "kind": service["kind"],
        "metadata": {"name": "rayclusters.ray.io"},
        "spec": {
            "group": "ray.io",
            "scope": "Namespaced",
            "names": {"kind": "RayCluster", "plural": "rayclusters", "singular": "raycluster"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def test_the_manuals_commands_bring_a_new_image_to_a_running_cluster(kubectl, kubectl_path, tmp_path):
    def succeed(*words, given=None):
        result = kubectl(*words, given=given and json.dumps(given))
        assert result.returncode == 0, result.stderr
        return result.stdout

    if kubectl("get", "crd", "rayclusters.ray.io").returncode:
        succeed("create", "-f-", given=ray_cluster_definition())
        wait_for(lambda: kubectl("get", "rayclusters").returncode == 0, timeout=120)
    running = manifest(write_config(tmp_path, **RUNNING), "--in-place", "--service-account", "old")
    succeed("apply", "-f-", given=running)
    # No operator runs here, so the test does its part: it makes the cluster, and names it in the status.
    cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "nemoserve-x"}}
    succeed("create", "-f-", given=cluster | {"spec": cluster_of(running)})
    status = {"status": {"activeServiceStatus": {"rayClusterName": "nemoserve-x"}}}
    succeed("patch", "rayservice/nemoserve", "--subresource=status", "--type=merge", "-p", json.dumps(status))
    try:
        write_config(tmp_path, b=TP8).rename(tmp_path / "serve_config.yaml")
        blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
        (update,) = (block for block in blocks if "--deployed" in block)
        (patch,) = (block for block in blocks if "patch raycluster" in block)
        script = update.replace("--image REGISTRY/nemoserve:0.1.0", "--image nemoserve:next --in-place") + patch
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": kubectl_path}, check=True)
        patched = json.loads(succeed("get", "raycluster/nemoserve-x", "-o", "json"))["spec"]
    finally:
        succeed("delete", "rayservice/nemoserve", "raycluster/nemoserve-x")
    pods = [group["template"]["spec"] for group in (patched["headGroupSpec"], *patched["workerGroupSpecs"])]
    assert [pod["containers"][0]["image"] for pod in pods] == ["nemoserve:next"] * 3
    assert [pod.get("serviceAccountName") for pod in pods] == [None] * 3
