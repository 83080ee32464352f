"""Writes the Kustomize examples and the Grafana dashboard: python cluster/generate.py [FOLDER]

A test holds what is committed against what this writes.
"""

import contextlib
import json
import shlex
import sys
import tempfile
from pathlib import Path

import yaml

from nemoserve.cli.main import main

LLAMA = {"checkpoint": "/checkpoints/llama.nemo", "adapter_dir": "/adapters/llama"}
# Name: what it shows, the model's args if there is a config, and the flags of `nemoserve manifest`.
EXAMPLES = {
    "one-gpu": ("One model on one GPU.", LLAMA, ""),
    "multi-node": (
        "TP 8 x PP 2: each replica spans two nodes, and a second replica comes with load.",
        LLAMA | {"tensor_parallel_size": 8, "pipeline_parallel_size": 2, "autoscaling": {"max_replicas": 2}},
        "",
    ),
    "cpu": ("No GPU.", LLAMA | {"cpus_per_worker": 8}, "--device cpu --image nemoserve-cpu:0.1.0"),
    "neuron": (
        "AWS Neuron.",
        {"checkpoint": LLAMA["checkpoint"], "tensor_parallel_size": 2},
        "--device neuron --image nemoserve-neuron:0.1.0",
    ),
    "head-fault-tolerance": (
        "Ray's state is in your Redis, so the replicas outlive the head and need not start again.",
        LLAMA | {"autoscaling": {"min_replicas": 2}},
        "--redis redis:6379",
    ),
    "in-place-upgrade": (
        "No second cluster is started for an upgrade, so it needs no second set of GPUs.",
        LLAMA | {"autoscaling": {"min_replicas": 2}},
        "--in-place",
    ),
    "batch": (
        "An offline batch on four GPUs.",
        LLAMA | {"autoscaling": {"max_replicas": 4}},
        "--name nemoserve-batch --batch /cache/batches/input.jsonl /cache/batches/output.jsonl",
    ),
    "selftest": (
        "The self-test at TP 2 x PP 2, on four GPUs. Read its report with: kubectl logs -f job/nemoserve-selftest",
        None,
        "--selftest 2 2",
    ),
}


def rate(metric, by="model"):
    return f"sum by ({by}) (rate(ray_{metric}[$__rate_interval]))"


def quantile(metric, by):
    return [f"histogram_quantile({share}, {rate(f'{metric}_bucket', f'{by}, le')})" for share in (0.5, 0.99)]


# Title: the unit, the legend, and the queries.
PANELS = {
    "Ready": ("bool", "{{model}}", ["max by (model) (ray_nemoserve_model_ready)"]),
    "Replicas": ("short", "{{model}}", ["max by (model) (ray_nemoserve_replicas)"]),
    "Requests": ("reqps", "{{model}} {{status}}", [rate("nemoserve_requests_total", "model, status")]),
    "First token, median and p99": ("s", "{{model}}", quantile("nemoserve_first_token_seconds", "model")),
    "Between tokens, median and p99": (
        "s",
        "{{model_name}}",
        quantile("vllm_inter_token_latency_seconds", "model_name"),
    ),
    "Generated tokens a second": ("short", "{{model_name}}", [rate("vllm_generation_tokens_total", "model_name")]),
    "In flight": ("short", "{{model}}", ["sum by (model) (ray_nemoserve_requests_in_flight)"]),
    "Queued in the ingress": ("short", "{{model}}", ["sum by (model) (ray_nemoserve_queued_requests)"]),
    "Shed": ("reqps", "{{model}}", [rate("nemoserve_shed_requests_total")]),
    "KV cache in use": ("percentunit", "{{model_name}}", ["avg by (model_name) (ray_vllm_kv_cache_usage_perc)"]),
    "Moved from a lost replica": ("reqps", "{{model}} {{kind}}", [rate("nemoserve_resumptions_total", "model, kind")]),
    "Adapter hits": ("reqps", "{{model}} {{result}}", [rate("nemoserve_adapter_requests_total", "model, result")]),
    "Conversions": (
        "ops",
        "{{model}} {{kind}} {{outcome}}",
        [rate("nemoserve_conversions_total", "model, kind, outcome")],
    ),
}


def dashboard():
    panels = [
        {
            "id": index + 1,
            "type": "timeseries",
            "title": title,
            "datasource": {"type": "prometheus", "uid": "${source}"},
            "gridPos": {"x": index % 3 * 8, "y": index // 3 * 8, "w": 8, "h": 8},
            "fieldConfig": {"defaults": {"unit": unit}},
            "targets": [
                {"refId": ref, "expr": query, "legendFormat": legend} for ref, query in zip("AB", queries, strict=False)
            ],
        }
        for index, (title, (unit, legend, queries)) in enumerate(PANELS.items())
    ]
    source = {"name": "source", "type": "datasource", "query": "prometheus"}
    return {
        "uid": "nemoserve",
        "title": "nemoserve",
        "schemaVersion": 39,
        "templating": {"list": [source]},
        "panels": panels,
    }


def serve_config(args):
    ingress = {"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress"}
    model = {"name": "llama", "import_path": "nemoserve_ray:build_model", "route_prefix": None, "args": args}
    return yaml.safe_dump({"applications": [ingress, model]}, sort_keys=False)


def write_example(folder, summary, args, flags):
    folder.mkdir(parents=True, exist_ok=True)
    kustomization = {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "resources": ["../../base", "ray.yaml"] if args else ["ray.yaml"],
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    words = ["manifest", *(["serve_config.yaml"] if args else []), *shlex.split(flags)]
    with open(folder / "ray.yaml", "w") as file, tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if args:
            Path("serve_config.yaml").write_text(serve_config(args))
        print(f"# {summary}\n# Generated by: nemoserve {shlex.join(words)}", file=file)
        with contextlib.redirect_stdout(file):
            if main(words):
                sys.exit(1)


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for name, example in EXAMPLES.items():
        write_example(root / "examples" / name, *example)
    (root / "monitoring").mkdir(exist_ok=True)
    (root / "monitoring" / "dashboard.json").write_text(json.dumps(dashboard(), indent=2) + "\n")
