"""An adapter whose numbers would not be finite in the engine never reaches one."""

import math
import re
import shutil

import pytest
import torch

from nemoserve import convert
from nemoserve.batch.models import prepare_batch_model
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import AdapterConverter
from nemoserve.errors import UnsupportedError
from tests.support.peft_adapters import ALTERED_MODULE, set_lora_value
from tests.support.references import LORA, ZARR, edit_adapter_weights, edit_config


@pytest.fixture(scope="module")
def sound_adapter(base, tmp_path_factory):
    return convert(LORA.path, tmp_path_factory.mktemp("sound"), base=base, dtype="float32")


@pytest.fixture
def peft(sound_adapter, tmp_path):
    """A sound adapter of rank 8, which the test may change."""
    return shutil.copytree(sound_adapter, tmp_path / "peft")


def convert_for_an_engine(base, adapter, **settings):
    """Returns a reference to the converted adapter, and its rank."""
    args = ModelArgs(checkpoint=str(base), adapters={"a": str(adapter)}, device="cpu", **settings)
    return AdapterConverter(args, base, 64).convert("a")


@pytest.mark.parametrize("side", ["A", "B"])
@pytest.mark.parametrize(("value", "words"), [(math.nan, "a NaN"), (-math.inf, "an infinity")])
def test_every_way_in_names_the_tensor(side, value, words, base, peft, tmp_path):
    set_lora_value(peft, side, value)
    cause = f"{ALTERED_MODULE}.lora_{side}.weight holds {words}"
    with pytest.raises(UnsupportedError, match=cause):
        convert_for_an_engine(base, peft)
    with pytest.raises(UnsupportedError, match=cause):
        convert(peft, tmp_path / "out", base=base)
    with pytest.raises(UnsupportedError, match=cause):
        convert(ZARR.path, tmp_path / "out", merge=peft)
    batch_model = prepare_batch_model("m", ModelArgs(checkpoint=str(base), adapters={"a": str(peft)}), ["a"])
    assert cause in batch_model.adapters["a"]


@pytest.mark.parametrize("side", ["linear_in", "linear_out"])
def test_a_nan_in_a_nemo_adapter_is_reported_by_nemos_name_for_the_tensor(side, base, tmp_path):
    source = LORA.unpacked(tmp_path / "nemo")
    key = next(key for key in torch.load(source / "model_weights.ckpt") if "kqv" in key and side in key)
    edit_adapter_weights(source, lambda state: state | {key: state[key] * math.nan})
    with pytest.raises(UnsupportedError, match=f"{re.escape(key)} holds a NaN"):
        convert_for_an_engine(base, source)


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
def test_a_value_is_refused_exactly_where_torch_overflows(dtype, side, value, scale, base, peft):
    loaded = torch.tensor(float(value)).to(getattr(torch, dtype))
    if side == "B":
        loaded *= scale  # As vLLM does.
    set_lora_value(peft, side, value, scale)
    if loaded.isfinite():
        _, rank = convert_for_an_engine(base, peft, dtype=dtype)
        assert rank == 8
    else:
        with pytest.raises(UnsupportedError, match=f"{ALTERED_MODULE}.lora_{side}.weight .* too large for {dtype}"):
            convert_for_an_engine(base, peft, dtype=dtype)


@pytest.mark.parametrize("alpha", [math.nan, math.inf])
def test_a_peft_alpha_that_is_not_finite_is_refused(alpha, base, peft):
    set_lora_value(peft, "A", 0, scale=alpha)
    with pytest.raises(UnsupportedError, match=f"lora_alpha is {alpha}"):
        convert_for_an_engine(base, peft)


@pytest.mark.parametrize("alpha", [math.nan, math.inf])
def test_a_nemo_alpha_that_is_not_finite_is_refused(alpha, base, tmp_path):
    tuning = {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 8, "alpha": alpha}}
    source = edit_config(LORA.unpacked(tmp_path / "nemo"), peft=tuning)
    with pytest.raises(UnsupportedError, match=f"lora_alpha is {alpha}"):
        convert_for_an_engine(base, source)


def test_a_merge_whose_product_overflows_is_refused(peft, tmp_path):
    set_lora_value(peft, "A", 1e30)
    set_lora_value(peft, "B", 1e30)
    with pytest.raises(UnsupportedError, match=r"down_proj\.weight with values that are not finite"):
        convert(ZARR.path, tmp_path / "out", merge=peft)
