"""`AsyncEngine.encode` and `.score` on real vLLM."""

import numpy as np
import pytest
import pytest_asyncio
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

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def embedder_folder(tmp_path_factory):
    return convert(EMBEDDER.path, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def adapter_folder(embedder_folder, tmp_path_factory):
    return random_adapter(embedder_folder, tmp_path_factory.mktemp("adapter"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def embedder(embedder_folder, adapter_folder, tmp_path_factory):
    settings = {
        "dtype": "float32",
        "adapters": {"tuned": adapter_folder},
        "cache_dir": tmp_path_factory.mktemp("cache"),
    }
    async with AsyncEngine.from_hf_dir(embedder_folder, **settings) as engine:
        yield engine


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reranker(tmp_path_factory):
    """Its weights are streamed from the checkpoint."""
    settings = {"dtype": "float32", "weight_storage": "memory", "cache_dir": tmp_path_factory.mktemp("cache")}
    async with AsyncEngine.from_checkpoint(RERANKER.path, **settings) as engine:
        yield engine


def options_for_each_of_two_prompts():
    return {
        "prompts": [TEXTS[0], "what is a class?"],
        "params": [None, {"input_type": "query"}],
        "adapter": ["tuned", None],
        "priority": [3, -3],
    }


async def test_a_text_gives_its_vector(embedder):
    assert_near(await embedder.encode(TEXTS[0]), VECTORS[0])


async def test_an_array_of_token_ids_gives_its_vector(embedder):
    assert_near(await embedder.encode(np.array(IDS[0])), VECTORS[0])


async def test_a_batch_may_mix_token_ids_texts_and_messages(embedder):
    prompts = (IDS[2], TEXTS[1], [{"role": "user", "content": TEXTS[0]}])
    assert_near(await embedder.encode(prompts), VECTORS[[2, 1, 0]])


async def test_an_empty_batch_gives_no_vectors(embedder):
    assert await embedder.encode([]) == []


async def test_each_prompt_may_have_its_own_options(embedder, embedder_folder, adapter_folder):
    (tuned_vector,) = embedded(embedder_folder, TEXTS[:1], adapter_folder)
    vectors = await embedder.encode(*options_for_each_of_two_prompts().values())
    assert_near(vectors, torch.stack([tuned_vector, VECTORS[1]]))


async def test_the_callers_arguments_are_left_unchanged(embedder):
    arguments = options_for_each_of_two_prompts()
    await embedder.encode(**arguments)
    assert arguments == options_for_each_of_two_prompts()


async def test_an_embedder_scores_by_similarity(embedder):
    assert_near(await embedder.score(TEXTS[0], TEXTS), VECTORS @ VECTORS[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"priority": [1, 2]}, "priority has 2 entries for 3 prompts"),
        ({"params": [{}]}, "params has 1 entries for 3 prompts"),
        ({"params": {"input_typ": "query"}}, "Did you mean 'input_type'"),
        ({"adapter": "other"}, "no adapter 'other'"),
    ],
)
async def test_encode_refuses_wrong_options(embedder, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        await embedder.encode(TEXTS, **options)


async def test_score_refuses_lists_of_different_lengths(embedder):
    with pytest.raises(ArgumentError, match="queries has 2 entries for 3 documents"):
        await embedder.score(TEXTS[:2], TEXTS)


async def test_an_embedder_refuses_to_generate_and_names_its_routes(embedder):
    with pytest.raises(ArgumentError, match="Its routes are: /v1/embeddings"):
        await anext(embedder.generate("x"))


@pytest.mark.slow
async def test_a_reranker_scores_pairs_as_transformers_does(reranker, tmp_path):
    queries = TEXTS
    passages = TEXTS[::-1]
    pairs = [f"question:{query} \n \n passage:{passage}" for query, passage in zip(queries, passages, strict=True)]
    expected = scored(convert(RERANKER.path, tmp_path / "reranker"), pairs)[:, 0]
    assert_near(await reranker.score(queries, passages), expected)
    assert_near(await reranker.score(queries[0], passages[0]), expected[0])


@pytest.mark.slow
async def test_a_reranker_encodes_a_text_as_its_score(reranker):
    assert_near(await reranker.encode(TEXTS), SCORES)
