"""Writes the Kustomize examples and the Grafana dashboard: python cluster/generate.py [FOLDER]

A test checks that the committed files are what this writes.
"""

import contextlib
import io
import json
import shlex
import string
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from nemoserve.cli.main import main as run_nemoserve
from nemoserve.json_types import JsonObject


class Example(NamedTuple):
    """A folder in cluster/examples."""

    summary: str
    model_args: JsonObject | None  # None if it needs no serve config.
    flags: str = ""  # Those of `nemoserve manifest`.
    service_account: JsonObject | None = None  # An example that has one needs no claim.


class Panel(NamedTuple):
    """A graph on the dashboard."""

    unit: str
    legend: str
    queries: list[str]


LLAMA: JsonObject = {"checkpoint": "/checkpoints/llama.nemo", "adapter_dir": "/adapters/llama"}
IN_A_BUCKET: JsonObject = {
    "checkpoint": "s3://my-models/checkpoints/llama.nemo",
    "adapter_dir": "s3://my-models/adapters/llama",
    "cache_dir": "s3://my-models/cache",
}
# On GKE the annotation is iam.gke.io/gcp-service-account, and on AKS azure.workload.identity/client-id.
WORKLOAD_IDENTITY: JsonObject = {
    "apiVersion": "v1",
    "kind": "ServiceAccount",
    "metadata": {
        "name": "nemoserve",
        "annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/nemoserve"},
    },
}
EXAMPLES = {
    "bucket": Example(
        "One model on one GPU, with all its files in a bucket. No volume is shared.",
        IN_A_BUCKET,
        "--service-account nemoserve",
        WORKLOAD_IDENTITY,
    ),
    "one-gpu": Example("One model on one GPU.", LLAMA),
    "multi-node": Example(
        "TP 8 x PP 2: each replica spans two nodes, and a second replica comes with load.",
        LLAMA | {"tensor_parallel_size": 8, "pipeline_parallel_size": 2, "autoscaling": {"max_replicas": 2}},
    ),
    "cpu": Example("No GPU.", LLAMA | {"cpus_per_worker": 8}, "--device cpu --image nemoserve-cpu:0.1.0"),
    "neuron": Example(
        "AWS Neuron.",
        {"checkpoint": LLAMA["checkpoint"], "tensor_parallel_size": 2},
        "--device neuron --image nemoserve-neuron:0.1.0",
    ),
    "head-fault-tolerance": Example(
        "Ray's state is in your Redis, so the replicas outlive the head and need not start again.",
        LLAMA | {"autoscaling": {"min_replicas": 2}},
        "--redis redis:6379",
    ),
    "in-place-upgrade": Example(
        "No second cluster is started for an upgrade, so it needs no second set of GPUs.",
        LLAMA | {"autoscaling": {"min_replicas": 2}},
        "--in-place",
    ),
    "batch": Example(
        "An offline batch on four GPUs.",
        LLAMA | {"autoscaling": {"max_replicas": 4}},
        "--name nemoserve-batch --batch /cache/batches/input.jsonl /cache/batches/output.jsonl",
    ),
    "selftest": Example(
        "The self-test at TP 2 x PP 2, on four GPUs. Read its report with: kubectl logs -f job/nemoserve-selftest",
        None,
        "--selftest 2 2",
    ),
}


def rate(metric: str, by: str = "model") -> str:
    """The PromQL for how fast a counter rises."""
    return f"sum by ({by}) (rate(ray_{metric}[$__rate_interval]))"


def median_and_p99(histogram: str, by: str) -> list[str]:
    buckets = rate(f"{histogram}_bucket", by=f"{by}, le")
    return [f"histogram_quantile({quantile}, {buckets})" for quantile in (0.5, 0.99)]


PANELS = {
    "Ready": Panel("bool", "{{model}}", ["max by (model) (ray_nemoserve_model_ready)"]),
    "Replicas": Panel("short", "{{model}}", ["max by (model) (ray_nemoserve_replicas)"]),
    "Requests": Panel("reqps", "{{model}} {{status}}", [rate("nemoserve_requests_total", "model, status")]),
    "First token, median and p99": Panel("s", "{{model}}", median_and_p99("nemoserve_first_token_seconds", "model")),
    "Between tokens, median and p99": Panel(
        "s",
        "{{model_name}}",
        median_and_p99("vllm_inter_token_latency_seconds", "model_name"),
    ),
    "Generated tokens a second": Panel("short", "{{model_name}}", [rate("vllm_generation_tokens_total", "model_name")]),
    "In flight": Panel("short", "{{model}}", ["sum by (model) (ray_nemoserve_requests_in_flight)"]),
    "Queued in the ingress": Panel("short", "{{model}}", ["sum by (model) (ray_nemoserve_queued_requests)"]),
    "Shed": Panel("reqps", "{{model}}", [rate("nemoserve_shed_requests_total")]),
    "KV cache in use": Panel("percentunit", "{{model_name}}", ["avg by (model_name) (ray_vllm_kv_cache_usage_perc)"]),
    "Moved from a lost replica": Panel(
        "reqps", "{{model}} {{kind}}", [rate("nemoserve_resumptions_total", "model, kind")]
    ),
    "Long prompts": Panel("reqps", "{{model}} {{outcome}}", [rate("nemoserve_prefills_total", "model, outcome")]),
    "Prefillers": Panel("short", "{{model}}", ["max by (model) (ray_nemoserve_prefill_replicas)"]),
    "Prompt tokens that want a prefiller": Panel(
        "short", "{{model}}", ["sum by (model) (ray_nemoserve_prefill_waiting_tokens)"]
    ),
    "Adapter hits": Panel("reqps", "{{model}} {{result}}", [rate("nemoserve_adapter_requests_total", "model, result")]),
    "Tokens a second, by key": Panel(
        "short", "{{key}} {{model}} {{kind}}", [rate("nemoserve_tokens_total", "key, model, kind")]
    ),
    "Requests, by key": Panel("reqps", "{{key}} {{status}}", [rate("nemoserve_key_requests_total", "key, status")]),
    "Versions": Panel("bool", "{{model}} {{version}}", ["max by (model, version) (ray_nemoserve_model_version) > 0"]),
    "Conversions": Panel(
        "ops",
        "{{model}} {{kind}} {{outcome}}",
        [rate("nemoserve_conversions_total", "model, kind, outcome")],
    ),
}
PANELS_PER_ROW = 3
PANEL_SIZE = 8  # Grafana's grid is 24 wide.


def grafana_panel(index: int, title: str, panel: Panel) -> JsonObject:
    row, column = divmod(index, PANELS_PER_ROW)
    targets = [
        {"refId": letter, "expr": query, "legendFormat": panel.legend}
        for letter, query in zip(string.ascii_uppercase, panel.queries, strict=False)
    ]
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": title,
        "datasource": {"type": "prometheus", "uid": "${source}"},
        "gridPos": {"x": column * PANEL_SIZE, "y": row * PANEL_SIZE, "w": PANEL_SIZE, "h": PANEL_SIZE},
        "fieldConfig": {"defaults": {"unit": panel.unit}},
        "targets": targets,
    }


def dashboard() -> JsonObject:
    """The dashboard as Grafana imports it. Its viewer chooses the Prometheus, in the variable `source`."""
    source = {"name": "source", "type": "datasource", "query": "prometheus"}
    return {
        "uid": "nemoserve",
        "title": "nemoserve",
        "schemaVersion": 39,
        "templating": {"list": [source]},
        "panels": [grafana_panel(index, title, panel) for index, (title, panel) in enumerate(PANELS.items())],
    }


def serve_config(model_args: JsonObject) -> str:
    ingress = {"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress"}
    model = {"name": "llama", "import_path": "nemoserve_ray:build_model", "route_prefix": None, "args": model_args}
    return yaml.safe_dump({"applications": [ingress, model]}, sort_keys=False)


def kustomization(example: Example) -> str:
    resources = ["../../base", "ray.yaml"] if example.model_args else ["ray.yaml"]
    document: JsonObject = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
    if not example.service_account:
        return yaml.safe_dump(document | {"resources": resources})
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "any"}}
    without_claims = {"target": {"kind": claim["kind"]}, "patch": json.dumps({"$patch": "delete", **claim})}
    return yaml.safe_dump(document | {"resources": [*resources, "service-account.yaml"], "patches": [without_claims]})


def manifest(example: Example) -> str:
    """What `nemoserve manifest` prints for the example, under a comment that gives the command."""
    config_argument = ["serve_config.yaml"] if example.model_args else []
    arguments = ["manifest", *config_argument, *shlex.split(example.flags)]
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(printed):
        if example.model_args:
            Path("serve_config.yaml").write_text(serve_config(example.model_args))
        exit_status = run_nemoserve(arguments)
    if exit_status:
        sys.exit(1)
    return f"# {example.summary}\n# Generated by: nemoserve {shlex.join(arguments)}\n{printed.getvalue()}"


def write_example(folder: Path, example: Example) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kustomization.yaml").write_text(kustomization(example))
    if example.service_account:
        (folder / "service-account.yaml").write_text(yaml.safe_dump(example.service_account, sort_keys=False))
    (folder / "ray.yaml").write_text(manifest(example))


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for name, example in EXAMPLES.items():
        write_example(root / "examples" / name, example)
    (root / "monitoring").mkdir(exist_ok=True)
    (root / "monitoring" / "dashboard.json").write_text(json.dumps(dashboard(), indent=2) + "\n")


if __name__ == "__main__":
    main()
