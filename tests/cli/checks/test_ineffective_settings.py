"""`nemoserve check` on settings that are accepted, and then have no effect."""

import pytest

from tests.support.references import Reference

# A key, `args` in which it has no effect, and a change to those `args` after which nothing is without effect.
CASES = [
    ("accelerator_type", {"device": "cpu", "accelerator_type": "H100"}, {"device": "cuda"}),
    ("gpu_fraction", {"device": "cpu", "gpu_fraction": 0.5}, {"device": "cuda"}),
    ("cpus_per_worker", {"device": "cuda", "cpus_per_worker": 2}, {"device": "cpu"}),
    ("devices_per_node", {"devices_per_node": 4}, {"tensor_parallel_size": 2}),
    ("max_adapter_bytes", {"max_adapter_bytes": 9}, {"adapter_dir": "examples/adapters"}),
    ("engine.max_loras", {"engine": {"max_loras": 2}}, {"adapter_dir": "examples/adapters"}),
    ("engine.ssl_certfile", {"engine": {"ssl_certfile": "a.pem"}}, {"engine": {}}),
    (
        "input_prefixes",
        {"input_prefixes": {"query": "q: "}},
        {"checkpoint": str(Reference("nemo2-llama-embedding").path)},
    ),
    (
        "autoscaling.upscale_delay_s",
        {"autoscaling": {"upscale_delay_s": 1}},
        {"autoscaling": {"upscale_delay_s": 1, "max_replicas": 2}},
    ),
]


@pytest.mark.parametrize(("key", "args"), [(key, args) for key, args, _ in CASES])
def test_a_setting_with_no_effect_is_named(check, key, args):
    status, printed = check(**args)
    assert status == 0
    assert f"note: atlas: args.{key} has no effect" in printed


@pytest.mark.parametrize("args", [args | change for _, args, change in CASES])
def test_a_setting_with_an_effect_is_not_named(check, args):
    status, printed = check(**args)
    assert status == 0
    assert "no effect" not in printed
