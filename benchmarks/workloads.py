"""The models that the benchmarks serve, as `args` of the serve config, and text to send them."""

import random

from nemoserve.json_types import JsonObject
from tests.support.references import ZARR

TINY: JsonObject = {"checkpoint": str(ZARR.path), "dtype": "float32"}
SMOL: JsonObject = {"checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32", "max_model_len": 1024}
WORDS = (
    "the a of to and in is it list class value name returns function model time year water house small first".split()
)


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))
