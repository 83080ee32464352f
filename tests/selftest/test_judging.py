"""The self-test's model, its reference and its judge, compared with NVIDIA's logits and against transformers."""

import json
from dataclasses import replace

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file

from nemoserve.cli.main import main
from nemoserve.config import ModelArgs
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve_ray.selftest import vocabulary
from nemoserve_ray.selftest.judge import TOLERANCE, judge_scores, judge_tokens
from nemoserve_ray.selftest.reference import FC2, ReferenceModel, key_of
from nemoserve_ray.selftest.specimen import ANSWER_TOKENS, LAYERS, Specimen
from nemoserve_ray.selftest.steps import CheckFailedError
from tests.support.references import LORA, ZARR, logits


@pytest.fixture(autouse=True)
def one_thread():
    """Threads that wait for each other make so small a model many times slower on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def read_zarr(folder):
    header = json.loads((folder / ".zarray").read_text())
    tensor = torch.empty(header["shape"], dtype=torch.bfloat16)
    for chunk in folder.glob("[0-9]*"):
        places = zip(map(int, chunk.name.split(".")), header["chunks"], strict=True)
        box = tuple(slice(place * size, (place + 1) * size) for place, size in places)
        tensor[box] = torch.frombuffer(bytearray(chunk.read_bytes()), dtype=torch.bfloat16).view(header["chunks"])
    return tensor


@pytest.mark.parametrize("recorded", [ZARR, LORA], ids=["model", "adapter"])
def test_the_reference_gives_the_logits_that_megatron_gave(recorded, tmp_path):
    weights = {}
    for header in ZARR.unpacked(tmp_path / "model").glob("model_weights/*/.zarray"):
        key, tensor = header.parent.name, read_zarr(header.parent)
        if ".layers." in key:
            weights |= {key.replace(".layers.", f".layers.{layer}."): each for layer, each in enumerate(tensor)}
        else:
            weights[key] = tensor
    adapter = torch.load(LORA.unpacked(tmp_path / "adapter") / "model_weights.ckpt") if recorded is LORA else {}
    model = ReferenceModel(weights, layers=2, kv_groups=2, head_size=32, adapter=adapter, adapter_scale=16 / 8)
    expected = load_file(recorded.folder / "expected.safetensors")

    computed = model.logits(expected["input_ids"][0].tolist())

    assert (computed[:, :500] - expected["logits"][0, :, :500]).abs().max() < 1e-3


@pytest.fixture(scope="module")
def specimen():
    return Specimen()


@pytest.fixture(scope="module")
def converted(specimen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("specimen")
    model, adapter = str(folder / "model.nemo"), str(folder / "adapter.nemo")
    specimen.save(folder / "model.nemo", folder / "adapter.nemo")
    assert main(["convert", model, str(folder / "model")]) == 0
    assert main(["convert", adapter, str(folder / "adapter"), "--base", model]) == 0
    return folder


def context_of(prompt):
    return [vocabulary.BOS, *vocabulary.tokens_of(prompt)]


def greedy(next_logits, prompt):
    """The answer, and the log probabilities of the five likeliest words at each of its tokens."""
    tokens, scores = context_of(prompt), []
    for _ in range(ANSWER_TOKENS):
        values, candidates = next_logits(tokens).float().log_softmax(-1).topk(5)
        scores.append(dict(zip(vocabulary.text_of(candidates.tolist()).split(), values.tolist(), strict=True)))
        tokens.append(int(candidates[0]))
    return vocabulary.text_of(tokens[-ANSWER_TOKENS:]), scores


def answer_of(model, prompt):
    return greedy(lambda tokens: model.logits(tokens)[-1], prompt)


def test_the_saved_model_and_adapter_are_the_reference_to_peft(specimen, converted):
    tokens = context_of(specimen.prompts[2])
    theirs = logits(converted / "model", torch.tensor([tokens]), converted / "adapter")[0]
    assert (theirs - specimen.adapted.logits(tokens)).abs().max() < 1e-3


def test_each_word_is_one_token_to_sentencepiece():
    tokens = list(range(len(vocabulary.SPECIAL_TOKENS), vocabulary.SIZE))
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.sentencepiece_model())
    assert tokenizer.encode(vocabulary.text_of(tokens)) == tokens
    assert vocabulary.tokens_of(tokenizer.decode(tokens)) == tokens


def test_the_model_suits_eight_gpus_in_each_of_four_stages(converted):
    shape = ModelShape.from_folder(converted / "model")
    shape.check(ModelArgs(checkpoint="model", tensor_parallel_size=8, pipeline_parallel_size=4), "cuda")
    assert shape.head_size == 64
    assert shape.kv_groups % 8 == 0
    assert shape.ffn_size % (8 * 128) == 0
    assert shape.dtype == "bfloat16"


def test_a_sound_model_in_bfloat16_stays_within_half_the_tolerance(specimen, converted):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(converted / "model", dtype=torch.bfloat16).requires_grad_(False)
    prompt = specimen.prompts[0]
    answer, scores = greedy(lambda tokens: model(torch.tensor([tokens])).logits[0, -1], prompt)
    assert judge_tokens(specimen.base, prompt, answer, ANSWER_TOKENS) < TOLERANCE / 2
    assert judge_scores(specimen.base, prompt, answer, scores) < TOLERANCE / 2


def test_the_loss_of_one_workers_share_of_one_matrix_is_seen(specimen):
    key, prompt = key_of(LAYERS - 1, f"{FC2}.weight"), specimen.prompts[0]
    damaged = specimen.base.weights[key].clone()
    damaged[:, : damaged.shape[1] // 8] = 0
    served = answer_of(replace(specimen.base, weights={**specimen.base.weights, key: damaged}), prompt)
    with pytest.raises(CheckFailedError, match="log probability of"):
        judge_scores(specimen.base, prompt, *served)


@pytest.mark.parametrize("scale", [0, 1], ids=["left out", "alpha ignored"])
def test_a_wrong_adapter_is_seen_in_the_text_alone(specimen, scale):
    answer, _ = answer_of(replace(specimen.adapted, adapter_scale=scale), specimen.prompts[0])
    with pytest.raises(CheckFailedError, match="likelier"):
        judge_tokens(specimen.adapted, specimen.prompts[0], answer, ANSWER_TOKENS)


def test_a_stream_that_starts_again_or_is_short_is_seen(specimen):
    prompt = specimen.prompts[1]
    words = answer_of(specimen.base, prompt)[0].split()
    with pytest.raises(CheckFailedError, match="likelier"):
        judge_tokens(specimen.base, prompt, " ".join(words[:8] + words[:-8]), ANSWER_TOKENS)
    with pytest.raises(CheckFailedError, match="31 tokens, not 32"):
        judge_tokens(specimen.base, prompt, " ".join(words[:-1]), ANSWER_TOKENS)


def test_a_log_probability_that_is_not_a_number_is_seen(specimen):
    with pytest.raises(CheckFailedError, match="nan"):
        judge_scores(specimen.base, specimen.prompts[0], "bab", [{"bab": float("nan")}])
