"""The dtype in which an engine may hold an adapter, and which the adapter's values must therefore fit."""

import pytest

from nemoserve import convert
from nemoserve.adapters.base import AdapterBase
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import adapter_dtype
from tests.support.references import ZARR


@pytest.mark.parametrize(
    ("stored", "settings", "expected"),
    [
        ("bfloat16", {}, "bfloat16"),
        ("float16", {}, "float16"),
        ("float32", {}, "bfloat16"),
        ("float32", {"engine": {"runner": "pooling"}}, "float16"),
        ("bfloat16", {"device": "cuda"}, "float16"),
        ("float16", {"device": "cuda", "dtype": "bfloat16"}, "bfloat16"),
        ("bfloat16", {"dtype": "half"}, "float16"),
        ("bfloat16", {"dtype": "float"}, "float32"),
        ("bfloat16", {"engine": {"lora_dtype": "float16"}}, "float16"),
    ],
)
def test_an_adapter_must_fit_the_narrowest_dtype_that_the_engine_may_use(stored, settings, expected, tmp_path):
    folder = convert(ZARR.path, tmp_path / "base", dtype=stored)
    args = ModelArgs(**{"checkpoint": str(folder), "device": "cpu"} | settings)
    assert adapter_dtype(args, AdapterBase.from_folder(folder)) == expected
