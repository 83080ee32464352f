"""An adapter whose numbers would not be finite in the engine never reaches one."""

import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemoserve import convert
from nemoserve.adapters.base import AdapterBase
from nemoserve.batch.models import prepare_batch_model
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import AdapterConverter, adapter_dtype
from nemoserve.errors import UnsupportedError
from tests.support.references import LORA, ZARR, edit_adapter_weights, edit_config

MODULE = "base_model.model.model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def sound(base, tmp_path_factory):
    return convert(LORA.path, tmp_path_factory.mktemp("sound"), base=base, dtype="float32")


def spoil(folder, side, value, scale=1):
    """Sets one element of a PEFT adapter of rank 8."""
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors[f"{MODULE}.lora_{side}.weight"][-1, -1] = value
    save_file(tensors, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 8 * scale}))
    return folder


@pytest.fixture
def peft(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "peft")


def for_an_engine(base, adapter, **settings):
    args = ModelArgs(checkpoint=str(base), adapters={"a": str(adapter)}, device="cpu", **settings)
    return AdapterConverter(args, base, 64).convert("a")


@pytest.mark.parametrize("side", "AB")
@pytest.mark.parametrize(("value", "words"), [(math.nan, "a NaN"), (-math.inf, "an infinity")])
def test_every_way_in_names_the_tensor(side, value, words, base, peft, tmp_path):
    spoil(peft, side, value)
    cause = f"{MODULE}.lora_{side}.weight holds {words}"
    with pytest.raises(UnsupportedError, match=cause):
        for_an_engine(base, peft)
    with pytest.raises(UnsupportedError, match=cause):
        convert(peft, tmp_path / "out", base=base)
    with pytest.raises(UnsupportedError, match=cause):
        convert(ZARR.path, tmp_path / "out", merge=peft)
    batch = prepare_batch_model("m", ModelArgs(checkpoint=str(base), adapters={"a": str(peft)}), ["a"])
    assert cause in batch.adapters["a"]


@pytest.mark.parametrize("side", ["linear_in", "linear_out"])
def test_a_nemo_adapter_is_told_of_in_its_own_names(side, base, tmp_path):
    source = LORA.unpacked(tmp_path / "nemo")
    key = next(key for key in torch.load(source / "model_weights.ckpt") if "kqv" in key and side in key)
    edit_adapter_weights(source, lambda state: state | {key: state[key] * math.nan})
    with pytest.raises(UnsupportedError, match=f"{re.escape(key)} holds a NaN"):
        for_an_engine(base, source)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("side", "value", "scale"),
    [
        ("A", 65519, 4),
        ("A", -65520, 1),
        ("B", 16376, 4),
        ("B", 16380, 4),
        ("B", 7e4, 0.5),
        ("A", 3.4e38, 1),
        ("B", 1e38, 4),
    ],
)
def test_it_is_refused_exactly_where_torch_overflows(dtype, side, value, scale, base, peft):
    loaded = torch.tensor(float(value)).to(getattr(torch, dtype))
    loaded *= scale if side == "B" else 1  # As vLLM does.
    spoil(peft, side, value, scale)
    if loaded.isfinite():
        assert for_an_engine(base, peft, dtype=dtype)[1] == 8
    else:
        with pytest.raises(UnsupportedError, match=f"{MODULE}.lora_{side}.weight .* too large for {dtype}"):
            for_an_engine(base, peft, dtype=dtype)


@pytest.mark.parametrize("alpha", [math.nan, math.inf])
def test_an_alpha_that_is_not_finite(alpha, base, peft, tmp_path):
    tuning = {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 8, "alpha": alpha}}
    for adapter in (spoil(peft, "A", 0, alpha), edit_config(LORA.unpacked(tmp_path / "nemo"), peft=tuning)):
        with pytest.raises(UnsupportedError, match=f"lora_alpha is {alpha}"):
            for_an_engine(base, adapter)


def test_a_merge_whose_product_overflows(peft, tmp_path):
    spoil(spoil(peft, "A", 1e30), "B", 1e30)
    with pytest.raises(UnsupportedError, match=r"down_proj\.weight with values that are not finite"):
        convert(ZARR.path, tmp_path / "out", merge=peft)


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
def test_the_dtype_that_an_adapter_must_fit(stored, settings, expected, tmp_path):
    folder = convert(ZARR.path, tmp_path / "base", dtype=stored)
    args = ModelArgs(**{"checkpoint": str(folder), "device": "cpu"} | settings)
    assert adapter_dtype(args, folder, AdapterBase.from_folder(folder)) == expected
