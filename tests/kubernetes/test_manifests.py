"""`nemoserve manifest` and the files in cluster/."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from nemoserve.cli.main import main
from nemoserve_ray.serve_config import models_of
from tests.kubernetes.manifests import config_of, container, groups_of, manifest, pods_of, write_config
from tests.support.programs import program
from tests.support.references import ROOT

CLUSTER = ROOT / "cluster"
SELFTEST = CLUSTER / "examples/selftest"
EXAMPLES = sorted(set((CLUSTER / "examples").iterdir()) - {SELFTEST})
BATCH = ["--batch", "/cache/in.jsonl", "/cache/out.jsonl"]
EVERY_FLAG = """--name llm --namespace default --image registry.example/llm:1 --service-account reader --secret hub
    --keys-secret keys --node-selector pool=llm --toleration pool=llm:NoSchedule --resource memory=200Gi
    --resource vpc.amazonaws.com/efa=4 --volume models:/checkpoints:ro --volume scratch:/data""".split()


def submit(kubectl, *resources):
    return kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=yaml.safe_dump_all(resources))


def assert_pods_accepted(kubectl, resource, *other_pods):
    # The CRD holds a pod's template to its schema alone. As a Pod it meets all of Kubernetes' rules.
    pods = [pod | {"apiVersion": "v1", "kind": "Pod"} for pod in (*pods_of(resource), *other_pods)]
    pods = [pod | {"metadata": pod["metadata"] | {"name": "pod"}} for pod in pods]
    result = submit(kubectl, resource, *pods)
    assert (result.returncode, result.stderr) == (0, "")


def assert_accepted(kubectl, resource):
    assert_pods_accepted(kubectl, resource)
    ServeDeploySchema.model_validate(config_of(resource))
    assert models_of(config_of(resource), served=resource["kind"] == "RayService")


def build(folder):
    built = subprocess.run([program("kustomize"), "build", folder], capture_output=True, text=True, check=True)
    return list(yaml.safe_load_all(built.stdout))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_kubernetes_accepts_each_example(kubectl, example):
    resources = build(example)
    assert submit(kubectl, *resources).returncode == 0
    (ray,) = (each for each in resources if each["apiVersion"] == "ray.io/v1")
    assert_accepted(kubectl, ray)
    claims = {each["metadata"]["name"] for each in resources if each["kind"] == "PersistentVolumeClaim"}
    (policy,) = (each for each in resources if each["kind"] == "NetworkPolicy")
    for pod in pods_of(ray):
        assert {each["persistentVolumeClaim"]["claimName"] for each in pod["spec"]["volumes"][1:]} == claims
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_kubernetes_accepts_the_selftest_which_needs_no_claim(kubectl):
    (job,) = build(SELFTEST)
    assert_pods_accepted(kubectl, job, job["spec"]["submitterPodTemplate"])
    assert not re.search("persistentVolumeClaim|/cache", json.dumps(job))


@pytest.mark.parametrize(("tp", "pp", "pods", "gpus_each"), [(1, 1, 1, "1"), (2, 2, 2, "2"), (8, 4, 4, "8")])
def test_the_selftest_gets_the_gpus_of_one_replica(tp, pp, pods, gpus_each):
    job = manifest("--selftest", tp, pp)
    command = f"nemoserve selftest --tensor-parallel-size {tp} --pipeline-parallel-size {pp} --address auto"
    assert job["spec"]["entrypoint"] == command
    (group,) = groups_of(job).values()
    assert group["minReplicas"] == pods
    assert container(group["template"])["resources"]["limits"]["nvidia.com/gpu"] == gpus_each


def test_the_early_service_reaches_the_pods_of_its_own_ray_service_alone(tmp_path):
    (service,) = (each["spec"] for each in build(CLUSTER / "base") if each["kind"] == "Service")

    def selected(pod):
        labels = pod["metadata"]["labels"] | {"ray.io/serve": "true"}  # KubeRay adds it while a pod can answer.
        return service["selector"].items() <= labels.items()

    config = write_config(tmp_path, a={})
    for pod in pods_of(manifest(config)):
        assert selected(pod)
        ports = {port["name"]: port["containerPort"] for port in container(pod)["ports"]}
        assert {port["name"]: port["port"] for port in service["ports"]}.items() <= ports.items()
    assert not any(map(selected, pods_of(manifest(config, "--name", "other"))))


def test_only_the_ingresss_pods_have_the_keys(tmp_path):
    groups = groups_of(manifest(write_config(tmp_path, ingress={"args": {"on_head": False}}, a={})))
    assert [name for name, group in groups.items() if "NEMOSERVE_API_KEYS" in json.dumps(group)] == ["ingress"]


def test_kubernetes_accepts_the_default_config_with_every_flag_and_refuses_a_typo(kubectl):
    resource = manifest(ROOT / "serve_config.yaml", *EVERY_FLAG)
    assert_accepted(kubectl, resource)
    resource["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert "maxReplica" in submit(kubectl, resource).stderr


def test_the_default_config_needs_no_flag_and_fits_one_gpu(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("NEMOSERVE_API_KEYS", "a-secret")
    resource = manifest()
    config = yaml.safe_load(resource["spec"]["serveConfigV2"])
    assert config["http_options"] == {"host": "0.0.0.0", "port": 8000}
    assert {(args.device, args.checkpoint) for args in models_of(config).values()} == {
        ("cuda", "examples/atlas.nemo"),
        ("cuda", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    }
    (group,) = resource["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert group["replicas"] == 1
    head, worker = pods_of(resource)
    assert [container(pod)["resources"]["limits"].get("nvidia.com/gpu") for pod in (head, worker)] == [None, "1"]
    for pod in (head, worker):
        assert {"name": "serve-grpc", "containerPort": 8001} in container(pod)["ports"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    assert next(each for each in container(head)["env"] if "API_KEYS" in each["name"])["valueFrom"]["secretKeyRef"]
    assert not re.search('a-secret|"/ready"|DRAINING_PERIOD', json.dumps(resource))


def test_the_flags_reach_the_pods(tmp_path):
    head, worker = pods_of(manifest(write_config(tmp_path, a={}), *EVERY_FLAG))
    for pod in (head, worker):
        assert (container(pod)["image"], pod["spec"]["serviceAccountName"]) == ("registry.example/llm:1", "reader")
        assert container(pod)["envFrom"] == [{"secretRef": {"name": "hub"}}]
        mounts = {each["mountPath"]: each.get("readOnly") for each in container(pod)["volumeMounts"]}
        assert mounts == {"/dev/shm": None, "/checkpoints": True, "/adapters": False, "/cache": False, "/data": False}
    assert (worker["spec"]["nodeSelector"], "nodeSelector" in head["spec"]) == ({"pool": "llm"}, False)
    assert {"key": "pool", "value": "llm", "effect": "NoSchedule", "operator": "Equal"} in worker["spec"]["tolerations"]
    assert {"memory": "200Gi", "vpc.amazonaws.com/efa": "4"}.items() <= container(worker)["resources"]["limits"].items()


@pytest.mark.parametrize(
    ("args", "limit", "devices", "pods"),
    [
        ({"autoscaling": {"min_replicas": 0, "max_replicas": 3}}, "nvidia.com/gpu", "1", (0, 3)),
        ({"tensor_parallel_size": 4, "pipeline_parallel_size": 2}, "nvidia.com/gpu", "4", (2, 2)),
        ({"tensor_parallel_size": 16}, "nvidia.com/gpu", "8", (2, 2)),
        ({"tensor_parallel_size": 8, "devices_per_node": 4}, "nvidia.com/gpu", "4", (2, 2)),
        ({"gpu_fraction": 0.4, "autoscaling": {"min_replicas": 2, "max_replicas": 5}}, "nvidia.com/gpu", "1", (1, 3)),
        ({"device": "neuron", "tensor_parallel_size": 32}, "aws.amazon.com/neuroncore", "32", (1, 1)),
        ({"device": "cpu", "tensor_parallel_size": 2, "cpus_per_worker": 4}, "cpu", "9", (1, 1)),
    ],
)
def test_worker_groups_are_sized_from_the_model(tmp_path, args, limit, devices, pods):
    config = write_config(tmp_path, a=args)
    (service,) = groups_of(manifest(config)).values()
    (batch,) = groups_of(manifest(config, *BATCH)).values()
    assert container(service["template"])["resources"]["limits"][limit] == devices
    assert (service["replicas"], batch["replicas"]) == pods


def test_a_group_can_grow_to_a_pod_for_each_replica_and_its_successor(tmp_path):
    """Ray may place shares so that no pod has room for the next one."""
    args = {"gpu_fraction": 0.1, "autoscaling": {"max_replicas": 400}}
    (group,) = groups_of(manifest(write_config(tmp_path, a=args, b=args))).values()
    assert group["maxReplicas"] >= 1600


def test_the_models_of_a_batch_take_turns_on_the_same_pods(tmp_path):
    (group,) = groups_of(manifest(write_config(tmp_path, a={}, b={"gpu_fraction": 0.5}), *BATCH)).values()
    assert group["maxReplicas"] == 1


def test_a_laptops_paths_move_onto_the_volumes_and_it_says_so(capsys, tmp_path):
    args = {"checkpoint": "/home/me/llama.nemo", "adapter_dir": "./tuned", "adapters": {"x": "s3://bucket/x.nemo"}}
    assert main(["manifest", str(write_config(tmp_path, a=args))]) == 0
    printed = capsys.readouterr()
    moved = models_of(yaml.safe_load(yaml.safe_load(printed.out)["spec"]["serveConfigV2"]))["a"]
    assert (moved.checkpoint, moved.adapter_dir) == ("/checkpoints/a/llama.nemo", "/adapters/a")
    assert (moved.adapters, printed.err.count("is on no volume")) == (args["adapters"], 2)


def test_the_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, CLUSTER / "generate.py", tmp_path], check=True)
    written = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.*")}
    committed = [*CLUSTER.glob("examples/*/*"), CLUSTER / "monitoring/dashboard.json"]
    assert written == {path.relative_to(CLUSTER): path.read_text() for path in committed}


def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    panels = json.loads((CLUSTER / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    command = [program("promtool"), "check", "rules", "--lint-fatal", CLUSTER / "monitoring/alerts.yaml", "panels.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("SUCCESS")) == (0, 2), result.stdout + result.stderr
