"""`nemoserve manifest` and the files in cluster/."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from nemoserve.cli.main import main
from nemoserve_ray.serve_config import models_of
from tests.programs import program
from tests.references import ROOT, run_cli

CLUSTER = ROOT / "cluster"
EXAMPLES = sorted((CLUSTER / "examples").iterdir())
EVERY_FLAG = """--name llm --namespace default --image registry.example/llm:1 --service-account reader --secret hub
    --keys-secret keys --node-selector pool=llm --toleration pool=llm:NoSchedule --resource memory=200Gi
    --resource vpc.amazonaws.com/efa=4 --volume models:/checkpoints:ro --volume scratch:/data""".split()


def write_config(folder, **models):
    applications = [{"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress"}]
    for name, args in models.items():
        args = {"checkpoint": "/checkpoints/a.nemo"} | args
        applications.append(
            {"name": name, "import_path": "nemoserve_ray:build_model", "route_prefix": None, "args": args}
        )
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": applications}))
    return folder / "config.yaml"


def manifest(capsys, config, *flags):
    assert main(["manifest", str(config), *flags]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def pods_of(resource):
    cluster = resource["spec"].get("rayClusterConfig") or resource["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def container(pod):
    return pod["spec"]["containers"][0]


def submit(kubectl, *resources):
    return kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=yaml.safe_dump_all(resources))


def assert_accepted(kubectl, resource):
    # The CRD holds a pod's template to its schema alone. As a Pod it meets all of Kubernetes' rules.
    pods = [pod | {"apiVersion": "v1", "kind": "Pod"} for pod in pods_of(resource)]
    pods = [pod | {"metadata": pod["metadata"] | {"name": "pod"}} for pod in pods]
    result = submit(kubectl, resource, *pods)
    assert (result.returncode, result.stderr) == (0, "")
    if served := resource["kind"] == "RayService":
        config = yaml.safe_load(resource["spec"]["serveConfigV2"])
    else:
        config = yaml.safe_load(
            yaml.safe_load(resource["spec"]["runtimeEnvYAML"])["env_vars"]["NEMOSERVE_BATCH_CONFIG"]
        )
    ServeDeploySchema.model_validate(config)
    assert models_of(config, served=served)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_kubernetes_accepts_each_example(kubectl, example):
    built = subprocess.run([program("kustomize"), "build", example], capture_output=True, text=True, check=True).stdout
    resources = list(yaml.safe_load_all(built))
    assert submit(kubectl, *resources).returncode == 0
    (ray,) = (each for each in resources if each["apiVersion"] == "ray.io/v1")
    assert_accepted(kubectl, ray)
    claims = {each["metadata"]["name"] for each in resources if each["kind"] == "PersistentVolumeClaim"}
    (policy,) = (each for each in resources if each["kind"] == "NetworkPolicy")
    for pod in pods_of(ray):
        assert {each["persistentVolumeClaim"]["claimName"] for each in pod["spec"]["volumes"][1:]} == claims
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_kubernetes_accepts_the_default_config_with_every_flag_and_refuses_a_typo(kubectl, capsys):
    resource = manifest(capsys, ROOT / "serve_config.yaml", *EVERY_FLAG)
    assert_accepted(kubectl, resource)
    resource["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert "maxReplica" in submit(kubectl, resource).stderr


def test_the_default_config_needs_no_flag_and_fits_one_gpu(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("NEMOSERVE_API_KEYS", "a-secret")
    resource = manifest(capsys, "serve_config.yaml")
    config = yaml.safe_load(resource["spec"]["serveConfigV2"])
    assert config["http_options"] == {"host": "0.0.0.0", "port": 8000}
    assert {(args.device, args.checkpoint) for args in models_of(config).values()} == {
        ("cuda", "examples/atlas.nemo"),
        ("cuda", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    }
    (group,) = resource["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert (group["minReplicas"], group["maxReplicas"]) == (1, 1)
    head, worker = pods_of(resource)
    assert [container(pod)["resources"]["limits"].get("nvidia.com/gpu") for pod in (head, worker)] == [None, "1"]
    for pod in (head, worker):
        assert {"name": "serve-grpc", "containerPort": 8001} in container(pod)["ports"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > 600
    assert next(each for each in container(head)["env"] if "API_KEYS" in each["name"])["valueFrom"]["secretKeyRef"]
    assert not re.search('a-secret|"/ready"|DRAINING_PERIOD', json.dumps(resource))


def test_the_flags_reach_the_pods(capsys, tmp_path):
    head, worker = pods_of(manifest(capsys, write_config(tmp_path, a={}), *EVERY_FLAG))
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
def test_worker_groups_are_sized_from_the_model(capsys, tmp_path, args, limit, devices, pods):
    (group,) = manifest(capsys, write_config(tmp_path, a=args))["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert container(group["template"])["resources"]["limits"][limit] == devices
    assert (group["minReplicas"], group["maxReplicas"]) == pods


def test_a_laptops_paths_move_onto_the_volumes_and_it_says_so(capsys, tmp_path):
    args = {"checkpoint": "/home/me/llama.nemo", "adapter_dir": "./tuned", "adapters": {"x": "s3://bucket/x.nemo"}}
    assert main(["manifest", str(write_config(tmp_path, a=args))]) == 0
    printed = capsys.readouterr()
    moved = models_of(yaml.safe_load(yaml.safe_load(printed.out)["spec"]["serveConfigV2"]))["a"]
    assert (moved.checkpoint, moved.adapter_dir) == ("/checkpoints/a/llama.nemo", "/adapters/a")
    assert (moved.adapters, printed.err.count("is on no volume")) == (args["adapters"], 2)


@pytest.mark.parametrize(
    ("args", "flags", "cause"),
    [
        ({"tensor_paralel_size": 2}, "", "tensor_parallel_size"),
        ({"pipeline_parallel_size": 2}, "--device neuron", "pipeline"),
        ({}, "--name My_Service", "lower-case"),
        ({}, "--volume /data", "CLAIM:/PATH"),
        ({}, "--toleration a=b:Never", "EFFECT"),
        ({}, "--batch in.jsonl /cache/out.jsonl", "in.jsonl is on no volume"),
    ],
)
def test_mistakes(capsys, tmp_path, args, flags, cause):
    status, printed = run_cli(capsys, "manifest", write_config(tmp_path, a=args), *flags.split())
    assert (status, cause in printed, "apiVersion" in printed) == (1, True, False), printed


def test_the_generated_files_are_current(tmp_path):
    subprocess.run([sys.executable, CLUSTER / "generate.py", tmp_path], check=True)
    written = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.*")}
    committed = [*CLUSTER.glob("examples/*/*"), CLUSTER / "monitoring/dashboard.json"]
    assert written == {path.relative_to(CLUSTER): path.read_text() for path in committed}


def test_the_dockerfile_agrees_with_the_project():
    project, text = (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
        (CLUSTER / "Dockerfile").read_text(),
    )
    (vllm,) = (each.removeprefix("vllm==") for each in project["optional-dependencies"]["gpu"])
    assert f"ARG BASE=vllm/vllm-openai:v{vllm}\n" in text
    assert set(re.findall(r"\d+\.\d+\.\d+", text)) == {vllm, project["version"]}
    assert (re.findall(r"^USER (.*)", text, re.MULTILINE)[-1], "[s3]" in text) == ("1000", True)
    sent = {line[1:] for line in (CLUSTER / "Dockerfile.dockerignore").read_text().split() if line.startswith("!")}
    assert {name for line in re.findall(r"^COPY (.*) ", text, re.MULTILINE) for name in line.split()} == sent
    assert all((ROOT / name).exists() for name in sent)


def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    panels = json.loads((CLUSTER / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    command = [program("promtool"), "check", "rules", "--lint-fatal", CLUSTER / "monitoring/alerts.yaml", "panels.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("SUCCESS")) == (0, 2), result.stdout + result.stderr
