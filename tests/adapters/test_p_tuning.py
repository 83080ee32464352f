"""Converting p-tuning. PEFT runs the result, and the expected values are those of NeMo's live model."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nemoserve import convert
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import AdapterConverter
from nemoserve.errors import UnsupportedError
from tests.support.p_tuning import P_TUNING, VIRTUAL_TOKENS
from tests.support.references import ZARR, contents, edit_adapter_weights, edit_config, logits, run_cli
from tests.support.refused_conversions import assert_refused

WITH_BASE = ["--base", ZARR.path]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return convert(P_TUNING.path, tmp_path_factory.mktemp("converted"), base=ZARR.path)


def table_of(folder):
    return load_file(folder / "adapter_model.safetensors")["prompt_embeddings"]


def test_it_gives_the_reference_logits_in_peft(base, converted):
    expected = load_file(P_TUNING.folder / "expected.safetensors")
    found = logits(base, expected["input_ids"][:, VIRTUAL_TOKENS:], converted)
    torch.testing.assert_close(found, expected["logits"], atol=1e-4, rtol=0)


def test_verify_and_inspect_take_it(converted, capsys):
    assert run_cli(capsys, "verify", P_TUNING.path, converted, *WITH_BASE)[0] == 0
    _, printed = run_cli(capsys, "inspect", P_TUNING.path, *WITH_BASE, "--json")
    assert json.loads(printed)["virtual_tokens"] == VIRTUAL_TOKENS


def test_the_converted_folder_is_an_adapter_too(base, converted, tmp_path):
    again = contents(convert(converted, tmp_path, base=base))
    assert {name: again[name] for name in again if name != "nemoserve.json"}.items() <= contents(converted).items()


def test_the_table_that_nemo_saved_is_not_trusted(converted, tmp_path):
    def with_zeroed_table(state):
        return {name: tensor * ("inference_table" not in name) for name, tensor in state.items()}

    source = edit_adapter_weights(P_TUNING.unpacked(tmp_path / "source"), with_zeroed_table)
    assert torch.equal(table_of(convert(source, tmp_path / "out", base=ZARR.path)), table_of(converted))


def test_the_ranks_and_stages_of_a_parallel_run_are_joined(converted, tmp_path):
    source = edit_config(
        P_TUNING.unpacked(tmp_path / "source"), tensor_model_parallel_size=2, pipeline_model_parallel_size=2
    )
    state = torch.load(source / "model_weights.ckpt")
    (source / "model_weights.ckpt").unlink()
    split_axes = {"first.weight": 0, "first.bias": 0, "second.weight": 1}
    for rank in range(2):
        shards = {}
        for name, tensor in state.items():
            axis = split_axes.get(name.partition("ptuning_adapter.")[2])
            shards[name] = tensor if axis is None else tensor.chunk(2, axis)[rank].clone()
        for stage, saved in enumerate([shards, {}]):  # Only the first stage has the embedding.
            folder = source / f"tp_rank_{rank:02}_pp_rank_{stage:03}"
            folder.mkdir()
            torch.save(saved, folder / "model_weights.ckpt")
    assert torch.equal(table_of(convert(source, tmp_path / "out", base=ZARR.path)), table_of(converted))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda state: {name: tensor for name, tensor in state.items() if "first.bias" not in name}, "first.bias"),
        (lambda state: {name: tensor * float("nan") for name, tensor in state.items()}, "holds a NaN"),
        (lambda state: state | {"model.decoder.adapter.weight": torch.ones(2)}, "only one method"),
    ],
    ids=["a tensor missing", "a NaN", "another method too"],
)
def test_unsound_weights_are_refused(change, expected, tmp_path):
    assert_refused(edit_adapter_weights(P_TUNING.unpacked(tmp_path / "source"), change), expected, flags=WITH_BASE)


def test_it_cannot_be_merged():
    assert_refused(ZARR.path, "cannot be merged", flags=["--merge", P_TUNING.path])


def test_a_base_from_another_stack_takes_it_once_the_user_asks(base, converted, tmp_path):
    hugging_face = tmp_path / "hugging-face"
    hugging_face.mkdir()
    for name, content in contents(base).items():
        if name != "nemoserve.json":
            (hugging_face / name).write_bytes(content)

    def version(**engine):
        args = ModelArgs(checkpoint=str(hugging_face), adapters={"tuned": str(converted)}, engine=engine)
        return AdapterConverter(args, hugging_face, max_rank=8).convert("tuned")[0]

    with pytest.raises(UnsupportedError, match="enable_prompt_embeds"):
        version()
    assert torch.equal(table_of(Path(version(enable_prompt_embeds=True).folder)), table_of(converted))
