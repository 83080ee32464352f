"""What cannot be converted exactly is refused by name, with no traceback and no output left."""

import fcntl
import io
import json
import os
import pickle
import random
import shutil
import tarfile
from collections import namedtuple

import pytest
import torch
import yaml

from benchmarks.megatron_writer import write_torch_dist
from nemoserve import convert
from nemoserve.errors import CheckpointError, NemoserveError, OutputError
from tests.support.references import BRIDGE, TRAINED, ZARR, Reference, contents, edit_config, pack, run_cli

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 890880\n"
FC1 = "model_weights/model.decoder.layers.mlp.linear_fc1.weight"
PER_RANK, GZIP = Reference("nemo1-llama-mprank-tp2"), Reference("nemo1-mistral-zarr-gzip")
QWEN = Reference("nemo2-qwen2")


@pytest.fixture
def refused(tmp_path, capsys):
    def check(source, *expected, flags=()):
        status, printed = run_cli(capsys, "convert", source, tmp_path / "new/out", *flags)
        assert status == 1
        assert all(text in printed for text in expected), printed
        assert not (tmp_path / "new").exists()

    return check


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_metadata(source, change):
    """With torch's own classes; Qwen2's file names only one of Megatron's."""

    class WithoutMegatron(pickle.Unpickler):
        def find_class(self, module, name):
            return Plan if "megatron" in module else super().find_class(module, name)

    with open(source / "weights/.metadata", "rb") as file:
        metadata = WithoutMegatron(file).load()
    change(metadata)
    kept = type(metadata)(metadata.state_dict_metadata, storage_data=metadata.storage_data)
    (source / "weights/.metadata").write_bytes(pickle.dumps(kept))
    return source


class Plan:
    pass


@pytest.mark.parametrize("reference", [ZARR, GZIP], ids=["plain", "gzip"])
@pytest.mark.parametrize("share", [0, 0.0003, 0.3, 0.9])
def test_a_truncated_archive(reference, share, source, refused):
    data = reference.path.read_bytes()
    source.write_bytes(data[: int(len(data) * share)])
    refused(source, "truncated")


def test_an_archive_cut_between_two_members(source, refused):
    with tarfile.open(ZARR.path) as archive:
        source.write_bytes(ZARR.path.read_bytes()[: archive.getmembers()[-1].offset])
    refused(source, "truncated")


def test_a_gzip_with_a_wrong_checksum(source, refused):
    data = bytearray(GZIP.path.read_bytes())
    data[-6] ^= 1
    source.write_bytes(data)
    refused(source, "CRC")


def test_a_git_lfs_pointer_for_the_archive(source, refused):
    source.write_text(LFS_POINTER)
    refused(source, "Git LFS pointer", "git lfs pull")


@pytest.mark.parametrize(
    ("reference", "pattern"),
    [(TRAINED, "weights/__0_0.distcp"), (ZARR, f"{FC1}/0.1.0"), (ZARR, "*.model"), (PER_RANK, "mp_rank_01/*")],
)
def test_a_git_lfs_pointer_inside(reference, pattern, source, refused):
    next(reference.unpacked(source).glob(pattern)).write_text(LFS_POINTER)
    refused(source, "Git LFS pointer")


@pytest.mark.parametrize(
    ("reference", "path", "expected"),
    [
        (ZARR, f"{FC1}/1.2.0", "1.2.0 is missing"),
        (ZARR, f"{FC1}/.zarray", "linear_fc1.weight is missing"),
        (TRAINED, "weights/__1_0.distcp", "__1_0.distcp"),
        (TRAINED, "weights/.metadata", "hidden files"),
        (PER_RANK, "mp_rank_00/model_weights.ckpt", "rank 0"),
        (PER_RANK, "mp_rank_01/model_weights.ckpt", "shard is missing"),
    ],
)
def test_a_missing_chunk_or_shard(reference, path, expected, source, refused):
    (reference.unpacked(source) / path).unlink()
    refused(source, expected)


@pytest.mark.parametrize(("reference", "path"), [(QWEN, "weights/__0_1.distcp"), (ZARR, f"{FC1}/0.0.0")])
def test_a_truncated_shard(reference, path, source, refused):
    os.truncate(reference.unpacked(source) / path, 5000)
    refused(source, "truncated")


@pytest.mark.parametrize("keep", [lambda chunks: chunks[:1], lambda chunks: chunks[:1] * 2], ids=["gap", "overlap"])
def test_chunks_that_do_not_cover_their_tensor(keep, source, refused):
    def change(metadata):
        entry = metadata.state_dict_metadata["module.decoder.layers.mlp.linear_fc2.weight"]
        entry.chunks = keep(entry.chunks)

    refused(edit_metadata(QWEN.unpacked(source), change), "linear_fc2.weight", "do not cover")


def test_a_tensor_that_no_rule_claims(source, refused):
    ZARR.unpacked(source)
    shutil.copytree(source / FC1, source / "model_weights/model.decoder.layers.mlp.mystery.weight")
    refused(source, "No rule", "model.decoder.layers.mlp.mystery.weight")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ffn_hidden_size": 128}, ["linear_fc1.weight", "[384, 128]", "[256, 128]"]),
        ({"num_query_groups": 4}, ["linear_qkv.weight"]),
        ({"num_layers": 1}, ["No rule", "decoder.layers.1"]),
        ({"num_layers": 10**12}, ["decoder.layers.2", "missing"]),
        ({"hidden_size": "${model.width}"}, ["hidden_size", "whole number"]),
        ({"mcore_gpt": False}, ["pre-mcore"]),
        ({"target": "nemo.collections.asr.models.ctc_bpe_models.EncDecCTCModelBPE"}, ["speech model"]),
        (
            {"target": "nemo.collections.nlp.models.language_modeling.megatron_t5_model.MegatronT5Model"},
            ["MegatronT5Model"],
        ),
        ({"position_embedding_type": None}, ["position_embedding_type", "learned_absolute"]),
        ({"rotary_interleaved": True}, ["rotary_interleaved"]),
        ({"transformer_block_type": "normformer"}, ["transformer_block_type"]),
        ({"softmax_scale": 0.1}, ["softmax_scale"]),
        ({"activation": "reglu"}, ["activation", "reglu"]),
        ({"window_size": [8, 8]}, ["window_size"]),
        ({"rotary_percentage": 0.5}, ["no supported family", "rotary_percent"]),
        ({"num_moe_experts": 4, "moe_router_score_function": "sigmoid"}, ["moe_router_score_function"]),
        ({"tokenizer": {"library": "sentencepiece", "model": "nemo:../../etc/hostname"}}, ["does not hold it"]),
    ],
)
def test_a_config_that_cannot_be_followed(changes, expected, source, refused):
    refused(edit_config(ZARR.unpacked(source), **changes), *expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nemo2-mixtral-presoftmax", ["--set moe_router_pre_softmax=false", "imported and not trained"]),
        ("nemo1-lora", ["adapter"]),
        ("nemo2-lora-tp2", ["adapter"]),
    ],
)
def test_a_reference_that_must_be_refused(name, expected, refused):
    refused(Reference(name).path, *expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model-type", "lama"], "Did you mean 'llama'"),
        (["--model-type", "qwen3"], "qk_layernorm"),
        (["--set", "seq_lenght=9"], "Did you mean 'seq_length'"),
        (["--set", "seq_length=long"], "whole number"),
        (["--dtype", "int8"], "int8"),
        (["--tokenizer", "/no/such/folder"], "does not exist"),
    ],
)
def test_a_wrong_option(flags, expected, refused):
    refused(ZARR.path, expected, flags=flags)


def test_another_models_tokenizer(source, tmp_path, refused):
    refused(
        ZARR.path,
        "1,500 tokens",
        "512 rows",
        flags=["--tokenizer", *Reference("atlas").unpacked(source).glob("*.model")],
    )


def test_an_unknown_model_class_until_its_family_is_named(source, refused, tmp_path):
    config = TRAINED.unpacked(source) / "context/model.yaml"
    config.write_text(config.read_text().replace("llama.LlamaModel", "baichuan.Baichuan2Model"))
    refused(source, "Baichuan2Model", "--model-type")
    assert TRAINED.logit_error(convert(source, tmp_path / "out", model_type="Llama")) < 1e-3


def test_plain_megatron_lm(source, refused):
    (BRIDGE.unpacked(source) / "iter_0000000/run_config.yaml").unlink()
    refused(source, "plain Megatron-LM")


def test_fp8_weights(source, refused):
    shutil.rmtree(TRAINED.unpacked(source) / "weights")
    weight = torch.zeros(2, 128, 128, dtype=torch.float8_e4m3fn)
    write_torch_dist(source / "weights", [("module.decoder.layers.self_attention.linear_proj.weight", weight)])
    refused(source, "FP8", "linear_proj.weight")


def test_fp8_weights_in_a_per_rank_file(source, refused):
    path = PER_RANK.unpacked(source) / "mp_rank_00/model_weights.ckpt"
    torch.save({"model.output_layer.weight": torch.zeros(8, 8, dtype=torch.float8_e4m3fn)}, path)
    refused(source, "FP8")


def test_a_full_disk_is_noticed_before_any_weight_is_read(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    monkeypatch.setattr(
        "nemoserve.checkpoint.weights.tensors.LazyTensor.read", lambda self: pytest.fail("read a weight")
    )
    refused(ZARR.path, "disk space", "1,000 are free")


def test_a_disk_that_fills_up_midway(refused, monkeypatch):
    def fail(descriptor):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", fail)
    refused(ZARR.path, "No space left")


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(OutputError, match="not empty"):
        convert(ZARR.path, tmp_path)
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_our_own_folder_is_replaced_but_only_by_a_whole_model(tmp_path):
    out = convert(TRAINED.path, tmp_path / "out")
    (out / "README.md").write_text("mine")
    before = contents(out)
    with pytest.raises(NemoserveError):
        convert(ZARR.path, out, overrides={"num_layers": 3})
    assert contents(out) == before
    assert contents(convert(ZARR.path, out)) == contents(convert(ZARR.path, tmp_path / "fresh")) | {
        "README.md": b"mine"
    }


def test_two_conversions_do_not_share_a_folder(tmp_path):
    other = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(other, fcntl.LOCK_EX)
    with pytest.raises(OutputError, match="Another conversion"):
        convert(ZARR.path, tmp_path)
    os.close(other)


def test_a_source_that_changes_meanwhile(source, tmp_path):
    shutil.copy(ZARR.path, source)
    with pytest.raises(CheckpointError, match="changed while"):
        convert(source, tmp_path / "out", progress=lambda done, total: os.utime(source, (1, 1)))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_runs_code(source, tmp_path, refused):
    (QWEN.unpacked(source) / "weights/.metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    refused(source, "posix.mkdir", "not run")
    torch.save(
        {"model.x": Touch(tmp_path / "ran")}, PER_RANK.unpacked(tmp_path / "ranks") / "mp_rank_00/model_weights.ckpt"
    )
    refused(tmp_path / "ranks", "posix.mkdir")
    assert not (tmp_path / "ran").exists()


def test_no_yaml_runs_code(source, tmp_path, refused):
    (ZARR.unpacked(source) / "model_config.yaml").write_text(yaml.dump({"num_layers": Touch(tmp_path / "ran")}))
    refused(source, "not plain YAML")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", ["../context/model.yaml", "/etc/hostname"])
def test_a_relative_path_stays_in_its_folder(path, source, refused):
    def change(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = path

    refused(edit_metadata(QWEN.unpacked(source), change), "relative_path", "outside")


@pytest.mark.parametrize(("name", "link"), [("../escape", ""), ("/escape", ""), ("tokenizer.model", "/etc/hostname")])
def test_a_member_stays_in_its_archive(name, link, source, refused):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = (tarfile.SYMTYPE if link else tarfile.REGTYPE), link
    with tarfile.open(shutil.copyfile(ZARR.path, source), "a") as archive:
        archive.addfile(member, io.BytesIO())
    refused(source, "outside the archive")


@pytest.mark.parametrize(
    "claim", [{"shape": [10**12, 384, 128]}, {"shape": [2, 384, 10**12], "chunks": [1, 96, 10**12]}]
)
def test_a_size_that_a_zarr_header_claims(claim, source, refused):
    edit_json(ZARR.unpacked(source) / FC1 / ".zarray", **claim)
    refused(source, "linear_fc1.weight")


def test_a_size_that_torch_metadata_claims(source, refused):
    def change(metadata):
        entry = metadata.state_dict_metadata["module.output_layer.weight"]
        entry.size = entry.chunks[0].sizes = torch.Size([10**12, 128])

    refused(edit_metadata(QWEN.unpacked(source), change), "claims the shape")


@pytest.mark.parametrize(
    "data", [b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b"."]
)
def test_a_size_that_a_pickle_claims(data, source, refused):
    (QWEN.unpacked(source) / "weights/.metadata").write_bytes(data)
    refused(source, "damaged")


def test_a_size_that_a_tar_header_claims(source, refused):
    member = tarfile.TarInfo("name")
    member.type, member.size = tarfile.GNUTYPE_LONGNAME, 2**40
    source.write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    refused(source, "claims")


@pytest.mark.parametrize(
    ("reference", "pattern"),
    [
        (QWEN, "weights/.metadata"),
        (QWEN, "context/model.yaml"),
        (QWEN, "context/nemo_tokenizer/tokenizer_config.json"),
        (PER_RANK, "mp_rank_01/model_weights.ckpt"),
        (ZARR, f"{FC1}/.zarray"),
        (ZARR, "*.model"),
    ],
)
def test_random_damage_is_never_a_traceback(reference, pattern, source, tmp_path):
    path = next(reference.unpacked(source).glob(pattern))
    sound, chance, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(25):
        data = bytearray(sound)
        data[chance.randrange(min(len(data), 9000 if "ckpt" not in pattern else 2500))] = chance.randrange(256)
        path.write_bytes(data)
        try:
            convert(source, tmp_path / "out")
        except NemoserveError:
            refusals += 1
    assert refusals


def test_a_folder_that_holds_no_checkpoint(source, tmp_path, refused):
    source.mkdir()
    (source / "notes.txt").touch()
    refused(source, "holds no NeMo checkpoint")
    refused(pack(source, tmp_path / "m.nemo"), "holds no NeMo checkpoint")
