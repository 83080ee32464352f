"""`AsyncEngine` with its checkpoint, its adapter and its cache in a bucket."""

import pytest

from nemoserve import AsyncEngine
from tests.local.asking import text_from
from tests.support.references import LORA, ZARR

pytestmark = pytest.mark.slow


async def test_the_model_and_its_adapter_give_their_references(s3):
    s3.put(str(ZARR.path), "models/m.nemo")
    s3.put(str(LORA.path), "models/lora.nemo")
    settings = {"adapters": {"tuned": "s3://models/lora.nemo"}, "cache_dir": "s3://models/cache", "dtype": "float32"}
    async with AsyncEngine.from_checkpoint("s3://models/m.nemo", **settings) as engine:
        for adapter, reference in ((None, ZARR), ("tuned", LORA)):
            case = reference.expected["prompts"][0]
            assert await text_from(engine, case["prompt"], adapter=adapter) == case["greedy_text"]
