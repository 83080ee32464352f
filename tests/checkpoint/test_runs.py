"""A run's folder means its newest finished checkpoint."""

import shutil

import pytest
import torch

from benchmarks.megatron_writer import write_per_rank
from nemoserve import convert
from nemoserve.checkpoint.source import locate, locate_newest_first
from nemoserve.checkpoint.steps import step_of
from nemoserve.errors import CheckpointError
from tests.conversion.test_layouts import assert_has_the_weights_of, save_as_nemo
from tests.support.references import BRIDGE, TRAINED, ZARR, contents, pack, run_cli
from tests.support.training_runs import Trainer


def nemo2_run(folder, *names):
    """A name that ends in `-unfinished` is a marker."""
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).touch() if name.endswith("-unfinished") else TRAINED.unpacked(folder / name)
    return folder


def name_of(source):
    return source.name.rpartition("/")[2]


@pytest.mark.parametrize(
    ("names", "newest"),
    [
        (["m--val_loss=9.0-step=9", "m--val_loss=1.0-step=10"], "m--val_loss=1.0-step=10"),
        (["m-step=9", "m-step=10-last", "m-step=10-last-unfinished"], "m-step=9"),
        (["m-step=9", "m-step=10-last"], "m-step=10-last"),
        (["m-step=10", "m-step=10-last", "m-step=10-EMA"], "m-step=10"),
        (
            ["m-epoch=0-consumed_samples=960.0", "m-epoch=0-consumed_samples=1280.0"],
            "m-epoch=0-consumed_samples=1280.0",
        ),
        (["m--reduced_train_step=99-loss=1-step=99", "m-step=100"], "m-step=100"),
    ],
)
def test_nemos_saves_go_by_their_counters_and_markers(names, newest, tmp_path):
    assert name_of(locate(str(nemo2_run(tmp_path / "run", *names)))) == newest


def test_saves_whose_names_have_only_an_epoch_go_by_the_step_inside(tmp_path):
    run = nemo2_run(tmp_path / "run", "m--val_loss=1-epoch=0", "m--val_loss=2-epoch=0", "m--val_loss=3-epoch=0")
    for loss, step in {1: 5, 2: 70, 3: 9}.items():
        torch.save({"global_step": step}, run / f"m--val_loss={loss}-epoch=0/weights/common.pt")
    assert [step_of(source.name, source.content) for source in locate_newest_first(str(run))] == [70, 9, 5]


@pytest.mark.parametrize("above", ["exp/2026/checkpoints", "exp/2026", "exp"])
def test_a_folder_above_the_saves_means_the_same(above, tmp_path):
    nemo2_run(tmp_path / "exp/2026/checkpoints", "m-step=1", "m-step=2", "m-step=3", "m-step=3-unfinished")
    assert name_of(locate(str(tmp_path / above))) == "m-step=2"


def test_a_run_in_an_archive_or_a_bucket_means_the_same(tmp_path, s3):
    trainer = Trainer(tmp_path)
    trainer.save(9), trainer.save(10), trainer.leave_half_written(11)
    expected = contents(convert(trainer.path(10), tmp_path / "expected"))
    s3.put(str(trainer.folder), "models/run", recursive=True)
    assert contents(convert("s3://models/run", tmp_path / "bucket")) == expected
    assert contents(convert(pack(trainer.folder, tmp_path / "run.tar"), tmp_path / "archive")) == expected


def test_only_the_newest_save_in_a_bucket_is_listed(tmp_path, s3, s3_gate):
    s3.put(str(nemo2_run(tmp_path / "run", "m-step=1", "m-step=2")), "models/run", recursive=True)
    requests = s3_gate.watch()
    locate("s3://models/run")
    prefixes = " ".join(request.args.get("prefix", "") for request in requests)
    assert "step=2" in prefixes
    assert "step=1" not in prefixes


@pytest.mark.parametrize("inside", ["", "m-step=1"])
def test_an_unfinished_save_is_never_taken(inside, tmp_path):
    run = nemo2_run(tmp_path / "run", "m-step=1", "m-step=1-unfinished")
    with pytest.raises(CheckpointError, match=r"finished.*Wait for training"):
        locate(str(run / inside))


@pytest.mark.parametrize("tracker", ["", "10"])
def test_an_iteration_beyond_megatrons_tracker_is_not_finished(tracker, tmp_path):
    run = BRIDGE.unpacked(tmp_path / "run")
    (run / "iter_0000000").rename(run / "iter_0000020")
    (run / "latest_checkpointed_iteration.txt").write_text(tracker)
    with pytest.raises(CheckpointError, match="no finished checkpoint"):
        locate(str(run))


def test_nemo1s_saves_in_the_folders_of_the_ranks_are_told_apart(tmp_path):
    source, run = tmp_path / "source", tmp_path / "run"
    save_as_nemo("llama", source, write_per_rank, tp=2)
    for rank in source.glob("mp_rank_*"):
        (run / rank.name).mkdir(parents=True)
        shutil.copy(rank / "model_weights.ckpt", run / rank.name / "m-step=20.ckpt")
        for other in ("m-step=3.ckpt", "m-step=21-last.ckpt"):
            (run / rank.name / other).write_bytes(b"not these")
    (run / "m-step=21-last-unfinished").touch()
    options = {"training_config": source / "model_config.yaml", "tokenizer": source / "tokenizer.model"}
    assert_has_the_weights_of("llama", convert(run, tmp_path / "out", **options))
    assert_has_the_weights_of("llama", convert(run / "m-step=20.ckpt", tmp_path / "named", **options))


def test_a_save_that_is_deleted_while_it_is_converted_is_passed_over(tmp_path):
    trainer = Trainer(tmp_path)
    trainer.save(1), trainer.save(2)

    def delete_it(done, total):
        if trainer.path(2).exists():
            trainer.delete(2)

    out = convert(trainer.folder, tmp_path / "out", progress=delete_it)
    assert contents(out) == contents(convert(trainer.path(1), tmp_path / "expected"))


def test_inspect_and_verify_take_a_run(tmp_path, capsys):
    trainer = Trainer(tmp_path)
    trainer.save(0), trainer.leave_half_written(1)
    assert run_cli(capsys, "inspect", trainer.folder)[0] == 0
    out = convert(trainer.folder, tmp_path / "out")
    assert ZARR.logit_error(out) < 1e-3
    assert run_cli(capsys, "verify", trainer.folder, out)[0] == 0
