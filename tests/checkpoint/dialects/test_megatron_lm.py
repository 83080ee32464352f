"""Plain Megatron-LM checkpoints, whose settings are a pickled command line."""

from argparse import Namespace

import pytest
import torch
import yaml

from nemoserve import convert
from nemoserve.checkpoint.reader import open_checkpoint
from nemoserve.checkpoint.source import locate
from tests.support.references import Reference, read_json
from tests.support.refused_conversions import MakesFolderWhenLoaded, assert_refused

LLAMA = Reference("mlm-llama-tp2")
WITH_RUN_CONFIG = Reference("mlm-llama31-run-config")
TOKENIZER = ["--tokenizer", LLAMA.tokenizer]


def with_args(folder, without=(), **changes):
    args = yaml.safe_load(open_checkpoint(locate(str(LLAMA.path))).training_config().text)["args"] | changes
    source = LLAMA.unpacked(folder / "source")
    kept = {key: value for key, value in args.items() if key not in without}
    torch.save({"args": Namespace(**kept)}, source / "iter_0000001/common.pt")
    return source


@pytest.mark.parametrize("reference", [LLAMA, WITH_RUN_CONFIG], ids=lambda reference: reference.name)
def test_the_stack_is_named_in_the_manifest(reference, tmp_path):
    out = convert(reference.path, tmp_path / "out", tokenizer=reference.tokenizer)
    assert read_json(out / "nemoserve.json")["source"]["dialect"] == "Megatron-LM"


def test_the_context_is_not_the_training_length(tmp_path):
    out = convert(LLAMA.path, tmp_path / "out", tokenizer=LLAMA.tokenizer)
    assert read_json(out / "config.json")["max_position_embeddings"] == 512


def test_args_are_found_among_the_weights(tmp_path):
    source = WITH_RUN_CONFIG.unpacked(tmp_path / "source")
    (source / "iter_0000001/run_config.yaml").unlink()
    assert WITH_RUN_CONFIG.logit_error(convert(source, tmp_path / "out")) < 1e-3


def test_the_older_name_of_the_epsilon_counts(tmp_path):
    source = with_args(tmp_path, without=["layernorm_epsilon"], norm_epsilon=3e-6)
    out = convert(source, tmp_path / "out", tokenizer=LLAMA.tokenizer)
    assert read_json(out / "config.json")["rms_norm_eps"] == 3e-6


def test_a_tokenizer_that_stayed_on_the_training_machine_is_asked_for():
    assert_refused(LLAMA.path, "tokenizer/tokenizer.model", "--tokenizer")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_legacy_models": True}, "legacy"),
        ({"spec": ["mylab.specs", "parallel_block"]}, "mylab.specs.parallel_block"),
        ({"my_flag": True}, "--harmless my_flag"),
        ({"squared_relu": True}, "both squared_relu and swiglu"),
        ({"group_query_attention": False}, "linear_qkv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_args_that_describe_another_model_are_refused(changes, named, tmp_path):
    assert_refused(with_args(tmp_path, **changes), named, flags=TOKENIZER)


def test_code_in_the_args_is_not_run(tmp_path):
    source = with_args(tmp_path, save=MakesFolderWhenLoaded(tmp_path / "made"))
    assert_refused(source, "It was not run", flags=TOKENIZER)
    assert not (tmp_path / "made").exists()


def test_args_that_unfold_to_millions_of_values_are_refused(tmp_path):
    assert_refused(with_args(tmp_path, data_path=[[0] * 4000] * 4000), "larger than any run's", flags=TOKENIZER)
