"""`nemoserve manifest` keeps each setting, or says why it does not."""

import pytest

from nemoserve_ray.serve_config import models_of
from tests.kubernetes.manifests import BATCH_FLAGS, config_of, groups_of, manifest, write_config
from tests.support.references import run_cli

BATCH = " ".join(BATCH_FLAGS)
NO_DRAINING = {"runtime_env": {"env_vars": {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0"}}}


@pytest.mark.parametrize(
    ("entries", "flags", "note"),
    [
        ({"a": {"cache_dir": "/scratch/cache"}}, "", "cache_dir /scratch/cache is on no volume"),
        ({"a": {"cache_dir": "/cache/../scratch"}}, "", "cache_dir /cache/../scratch is on no volume"),
        ({"a": {"cache_dir": "scratch"}}, BATCH, "cache_dir scratch is on no volume"),
        ({"a": {"engine": {"chat_template": "chat.jinja"}}}, "", "engine.chat_template names chat.jinja"),
        (
            {"a": {"engine": {"speculative_config": {"model": "/draft"}}}},
            BATCH,
            "speculative_config.model names /draft",
        ),
        ({"a": {"accelerator_type": "H100"}}, "", "which nodes are H100"),
        ({"a": {"accelerator_type": "H100"}, "b": {"accelerator_type": "L4"}}, "--node-selector a=b", "and which L4"),
        ({"a": {"device": "cpu"}}, "--device cuda", "a: it stays on cpu"),
        ({"top": {"http_options": {"port": 9000}}}, "", "http_options.port: 9000 is written as 8000"),
        ({"top": {"http_options": {"host": "127.0.0.1"}}}, "", "http_options.host: 127.0.0.1 is written as 0.0.0.0"),
        ({"top": {"grpc_options": {"port": 9001}}}, "", "grpc_options.port: 9001 is written as 8001"),
        ({"top": {"proxy_location": "HeadOnly"}}, "", "proxy_location: HeadOnly is written as EveryNode"),
        ({"top": {"controller_options": NO_DRAINING}}, "", "MIN_DRAINING_PERIOD_S is left out"),
        ({"top": {"controller_options": NO_DRAINING}}, BATCH, "no effect: controller_options"),
        ({}, f"{BATCH} --redis redis:6379", "--redis is for a RayService"),
        ({}, f"{BATCH} --in-place", "--in-place is for a RayService"),
        ({}, f"{BATCH} --keys-secret keys", "--keys-secret is for a RayService"),
        ({}, "--selftest 1 1", "config.yaml is not read"),
        ({}, "--in-place", "patch the RayCluster"),
        ({}, "--resource cpu=4 --resource cpu=8", "--resource gives cpu more than once"),
        ({}, "--volume a:/data --volume b:/data/", "--volume gives /data more than once"),
    ],
)
def test_a_setting_that_is_not_followed_gets_a_note(capsys, tmp_path, entries, flags, note):
    manifest(write_config(tmp_path, **{"a": {}} | entries), *flags.split())
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("addition", "flags", "note"),
    [
        ("- {name: other, import_path: 'other:app', route_prefix: /other}", "", "other: it is not nemoserve's"),
        ("  deployments: [{name: Replica, placement_group_strategy: SPREAD}]", "", "`placement_group_strategy`"),
        ("  runtime_env: {env_vars: {A: b}}", BATCH, "no effect: a.runtime_env"),
    ],
)
def test_a_key_of_serves_own_that_is_not_followed_gets_a_note(capsys, tmp_path, addition, flags, note):
    config = write_config(tmp_path, a={})
    config.write_text(f"{config.read_text()}{addition}\n")
    manifest(config, *flags.split())
    assert note in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", BATCH])
@pytest.mark.parametrize(
    "args",
    [
        {"cache_dir": "/cache/mine"},
        {"cache_dir": "/checkpoints/scratch/cache"},
        {"node_resource": "fast"},
        {"engine": {"chat_template": "/checkpoints/chat.jinja", "speculative_config": {"model": "org/draft"}}},
        {"engine": {"chat_template": "/{{ messages[0].content }}"}},
    ],
    ids=str,
)
def test_a_setting_that_suits_the_pods_is_kept_without_a_word(capsys, tmp_path, args, flags):
    resource = manifest(write_config(tmp_path, a=args), "--volume", "scratch:/checkpoints/scratch", *flags.split())
    assert models_of(config_of(resource))["a"].model_dump(include=set(args)) == args
    assert capsys.readouterr().err == ""


def test_a_laptops_paths_move_onto_the_volumes_with_a_note_for_each(capsys, tmp_path):
    args = {"checkpoint": "/home/me/llama.nemo", "adapter_dir": "./tuned", "adapters": {"x": "s3://bucket/x.nemo"}}
    moved = models_of(config_of(manifest(write_config(tmp_path, a=args))))["a"]
    assert moved.checkpoint == "/checkpoints/a/llama.nemo"
    assert moved.adapter_dir == "/adapters/a"
    assert moved.adapters == args["adapters"]
    assert capsys.readouterr().err.count("is on no volume") == 2


def test_a_users_node_resource_gets_pods_of_its_own(tmp_path):
    groups = groups_of(manifest(write_config(tmp_path, a={}, b={"node_resource": "fast"})))
    assert list(groups) == ["cuda-1", "cuda-1-fast"]


def test_a_config_taken_out_of_a_manifest_gives_the_same_manifest(tmp_path):
    first = manifest(write_config(tmp_path, ingress={"args": {"on_head": False}}, a={"gpu_fraction": 0.5}))
    (tmp_path / "again.yaml").write_text(first["spec"]["serveConfigV2"])
    assert manifest(tmp_path / "again.yaml") == first


def test_the_ingresss_own_options_are_kept_on_its_pods(tmp_path):
    deployment = {"name": "Ingress", "ray_actor_options": {"num_cpus": 2}}
    resource = manifest(write_config(tmp_path, ingress={"args": {"on_head": False}, "deployments": [deployment]}))
    bundles = [{"CPU": 2, "nemoserve:ingress": 0.001}]
    assert config_of(resource)["applications"][0]["deployments"] == [deployment | {"placement_group_bundles": bundles}]


@pytest.mark.parametrize(
    ("entries", "flags", "cause"),
    [
        ({"a": {"tensor_paralel_size": 2}}, "", "tensor_parallel_size"),
        ({"a": {"pipeline_parallel_size": 2}}, "--device neuron", "pipeline"),
        ({"a": {"cache_dir": "/checkpoints/cache"}}, "", "/checkpoints is read-only"),
        ({"a": {"node_resource": "x"}, "b": {"node_resource": "x", "tensor_parallel_size": 8}}, "", "both have 'x'"),
        ({"a": {"node_resource": "$pool"}}, BATCH, "must be made of letters"),
        ({"a": {"node_resource": "x" * 60}}, "", "too long a name"),
        ({"a": {"accelerator_type": "H100"}, "b": {"accelerator_type": "h100"}}, "", "both be named h100-1"),
        ({"a": {"tensor_parallel_size": 8}}, "--resource nvidia.com/gpu=4", "cuda-8 needs 8"),
        ({"top": {"http_options": {"ssl_keyfile": "key", "ssl_certfile": "certificate"}}}, "", "no TLS"),
        ({}, "--name My_Service", "lower-case"),
        ({}, "--volume /data", "CLAIM:/PATH"),
        ({}, "--toleration a=b:Never", "EFFECT"),
        ({}, "--batch in.jsonl /cache/out.jsonl", "in.jsonl is on no volume"),
        ({}, "--batch /cache/in.jsonl /checkpoints/out.jsonl", "out.jsonl is on a read-only volume"),
        ({}, "--selftest 0 1", "tensor_parallel_size"),
        ({}, "--deployed absent.yaml", "cannot read absent.yaml"),
        ({}, "--deployed config.yaml", "config.yaml holds no RayService"),
    ],
)
def test_a_mistake_is_refused_with_its_cause_and_no_manifest(capsys, tmp_path, monkeypatch, entries, flags, cause):
    monkeypatch.chdir(tmp_path)
    status, printed = run_cli(capsys, "manifest", write_config(tmp_path, **{"a": {}} | entries), *flags.split())
    assert status == 1
    assert cause in printed
    assert "apiVersion" not in printed
