"""`nemoserve check` on whether the models fit a device's memory and the cluster."""

from nemoserve_ray.hardware import Hardware


def test_a_context_too_long_for_the_gpu_is_a_mistake(check):
    status, printed = check(device="cuda", accelerator_type="T4", overrides={"seq_length": 10**8})
    assert status == 1
    assert "102 GB of KV cache" in printed


def test_a_kv_cache_too_small_for_one_sequence_is_a_warning(check):
    _, printed = check(engine={"kv_cache_memory_bytes": 100_000})
    # 256 tokens, 4 layers, 2 groups of 32 keys and values, 2 bytes each.
    assert "one sequence of 256 tokens takes 262 kB" in printed


def test_a_replica_too_large_for_the_cluster_is_a_warning(check, monkeypatch):
    cluster = Hardware("the running cluster", [{"GPU": 2}, {"GPU": 1}])
    monkeypatch.setattr("nemoserve.cli.check.find_hardware", lambda address: cluster)
    status, printed = check(device="cuda", tensor_parallel_size=2, pipeline_parallel_size=2)
    assert status == 0
    shortage = "a replica needs 4 GPU with 2 GPU on each node that it uses; available: 3 GPU"
    assert f"atlas will wait for more nodes: {shortage}" in printed
