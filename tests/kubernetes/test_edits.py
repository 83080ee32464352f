"""Each kind of edit goes through `nemoserve manifest` and KubeRay's rules, and must end as the manual's table says."""

import re
from typing import NamedTuple

import pytest

from tests.kubernetes import kuberay
from tests.kubernetes.editing import MANUAL, RUNNING, TP8, before_and_after
from tests.kubernetes.manifests import cluster_of, config_of

CONTROLLER = {"controller_options": {"runtime_env": {"env_vars": {"RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "60"}}}}

# The first cell of each row of the table, and edits of that kind, in the form that `before_and_after` takes.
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


class Row(NamedTuple):
    """What the manual says of one kind of edit."""

    restarts: str
    second_cluster: str
    in_place: str


def manuals_table():
    """The rows of the table whose first heading is "Edit", by their first cells."""
    lines = re.search(r"^\| Edit \|.*\n\|[-|]+\n((?:\|.*\n)+)", MANUAL.read_text(), re.MULTILINE)[1]
    rows = {}
    for line in lines.splitlines():
        kind, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        rows[kind] = Row(*cells)
    return rows


def without_replicas(cluster):
    """`replicas` is only where a group starts. From then on it is the autoscaler's."""
    return cluster | {"workerGroupSpecs": [group | {"replicas": None} for group in cluster["workerGroupSpecs"]]}


def has_arrived(outcome, applied):
    """Whether the cluster that serves in the end is all that the applied manifest asks for."""
    if outcome.config != config_of(applied):
        return False
    return without_replicas(outcome.cluster) == without_replicas(cluster_of(applied))


def who_restarts(outcome, edit):
    """Who restarts, in the words of the manual's table."""
    if outcome.second_cluster:
        return "everything"
    if not outcome.restarted:
        return "nothing"
    if outcome.restarted == {"nemoserve"}:
        return "the ingress"
    return "that model" if outcome.restarted == edit.keys() else f"others too: {outcome.restarted}"


for_each_edit = pytest.mark.parametrize(
    ("kind", "edit"), [(kind, edit) for kind, edits in EDITS.items() for edit in edits], ids=str
)


def test_the_table_has_a_row_for_each_kind_of_edit():
    assert list(manuals_table()) == list(EDITS)


@for_each_edit
def test_an_edit_arrives_and_restarts_what_the_table_says(tmp_path, kind, edit):
    row = manuals_table()[kind]
    running, applied = before_and_after(tmp_path, edit)
    outcome = kuberay.apply(running, applied)
    assert has_arrived(outcome, applied)
    assert who_restarts(outcome, edit) == row.restarts
    assert ("yes" if outcome.second_cluster else "no") == row.second_cluster


@for_each_edit
def test_with_in_place_an_edit_arrives_only_where_the_table_says(tmp_path, kind, edit):
    running, applied = before_and_after(tmp_path, edit, "--in-place")
    arrived = has_arrived(kuberay.apply(running, applied), applied)
    assert ("arrives" if arrived else "needs the patch") == manuals_table()[kind].in_place
