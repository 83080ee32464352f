"""Bridge's LoRA beside its base, and the adapters that can only be merged, through the running service."""

import shutil

import pytest

from tests.support.ray_cluster import wait_for
from tests.support.references import Reference

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def node(cluster):
    cluster.add_node(num_cpus=2, num_gpus=0)


def on_its_base(adapter, **more):
    return {"checkpoint": str(adapter.base.path), "dtype": "float32", "max_model_len": 256, **more}


@pytest.mark.parametrize("name", ["nemo2-dora", "bridge-dora", "bridge-lora-moe-ep2"])
def test_a_merge_gives_the_adapters_tokens(cluster, name):
    adapter = Reference(name)
    cluster.deploy(**{name: on_its_base(adapter, merge=str(adapter.path))})
    cluster.assert_greedy(name, adapter)


def test_bridges_lora_is_served_from_the_folder_and_its_dora_gets_the_remedy(cluster, tmp_path):
    lora, dora = Reference("bridge-lora-tp2"), Reference("bridge-dora")
    assert lora.base == dora.base
    for name, adapter in (("lora", lora), ("dora", dora)):
        shutil.copytree(adapter.path, tmp_path / name)
    cluster.deploy(served=on_its_base(lora, adapter_dir=str(tmp_path)))
    cluster.assert_greedy("served:lora", lora)
    wait_for(lambda: cluster.complete("served:dora", "x").status_code == 422)
    assert "`merge`" in cluster.complete("served:dora", "x").text
