"""`AsyncEngine.encode` and `.score` on real vLLM."""

import copy

import numpy as np
import pytest
import torch

from nemoserve import AsyncEngine, convert
from nemoserve.errors import ArgumentError
from tests.support.retrieval import (
    EMBEDDER,
    IDS,
    RERANKER,
    SCORES,
    TEXTS,
    VECTORS,
    assert_near,
    embedded,
    random_adapter,
    scored,
)


async def test_encode_and_score_by_similarity(tmp_path):
    folder = convert(EMBEDDER.path, tmp_path / "embedder")
    adapter = random_adapter(folder, tmp_path / "adapter")
    async with AsyncEngine.from_hf_dir(folder, dtype="float32", adapters={"tuned": adapter}) as engine:
        assert_near(await engine.encode(TEXTS[0]), VECTORS[0])
        assert_near(await engine.encode(np.array(IDS[0])), VECTORS[0])
        assert_near(await engine.encode((IDS[2], TEXTS[1], [{"role": "user", "content": TEXTS[0]}])), VECTORS.flip(0))
        assert await engine.encode([]) == []

        arguments = [TEXTS[0], "what is a class?"], [None, {"input_type": "query"}], ["tuned", None], [3, -3]
        before = copy.deepcopy(arguments)
        assert_near(await engine.encode(*arguments), torch.stack([embedded(folder, TEXTS[:1], adapter)[0], VECTORS[1]]))
        assert arguments == before

        assert_near(await engine.score(TEXTS[0], TEXTS), VECTORS @ VECTORS[0])
        for call, cause in [
            (engine.encode(TEXTS, priority=[1, 2]), "priority has 2 entries for 3 prompts"),
            (engine.encode(TEXTS, params=[{}]), "params has 1 entries for 3 prompts"),
            (engine.encode(TEXTS, {"input_typ": "query"}), "Did you mean 'input_type'"),
            (engine.encode(TEXTS, adapter="other"), "no adapter 'other'"),
            (engine.score(TEXTS[:2], TEXTS), "queries has 2 entries for 3 documents"),
            (anext(engine.generate("x")), "Its routes are: /v1/embeddings"),
        ]:
            with pytest.raises(ArgumentError, match=cause):
                await call


@pytest.mark.slow
async def test_a_reranker_streamed_from_its_checkpoint(tmp_path):
    pairs = [f"question:{query} \n \n passage:{passage}" for query, passage in zip(TEXTS, TEXTS[::-1], strict=True)]
    expected = scored(convert(RERANKER.path, tmp_path / "reranker"), pairs)[:, 0]
    async with AsyncEngine.from_checkpoint(RERANKER.path, dtype="float32", weight_storage="memory") as engine:
        assert_near(await engine.score(TEXTS, TEXTS[::-1]), expected)
        assert_near(await engine.score(TEXTS[0], TEXTS[2]), expected[0])
        assert_near(await engine.encode(TEXTS), SCORES)
