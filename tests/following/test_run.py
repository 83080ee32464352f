"""Which checkpoints of a run become versions, and which version a model starts on."""

import json
import shutil

import pytest
import torch
import yaml

from nemoserve.config import ModelArgs, parse
from nemoserve.conversion.caches import open_cache
from nemoserve.errors import ConfigError, OutputError, RefusedError, SourceUnavailableError
from nemoserve.following import history
from nemoserve.following.identity import record_key
from nemoserve.following.run import FollowedRun, starting_point
from nemoserve_ray.serve_config import single_model_config
from tests.support.references import ZARR, run_cli
from tests.support.training_runs import Trainer, with_nan


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path)


@pytest.fixture
def args(trainer, tmp_path):
    return ModelArgs(checkpoint=str(trainer.folder), follow=True, cache_dir=str(tmp_path / "cache"))


def look(args, record):
    """Do as the Converter does, until the run has nothing new. Every replica follows at once."""
    while version := FollowedRun(args).next_version(record):
        history.add(record, version)
        if record.target:
            record[record.target].is_proven = True
            record.serving, record.target = record.target, None
    open_cache(args.cache_dir).version_records.write(record_key("m", args), record)
    return {entry["step"]: entry["state"] for entry in history.listing(record)}


def test_the_newest_finished_save_is_taken_and_those_between_are_skipped(trainer, args):
    trainer.save(1)
    record = starting_point("m", args).record
    trainer.save(2), trainer.save(3), trainer.leave_half_written(4)
    assert look(args, record) == {1: "ready", 3: "serving"}
    trainer.delete(3)
    assert look(args, record) == {1: "ready", 3: "serving"}


@pytest.mark.parametrize(
    ("alter", "settings", "cause"),
    [
        (with_nan, {}, "linear_fc2.*NaN"),
        (lambda tensors: tensors.popitem(), {}, "missing|lacks"),
        (lambda tensors: None, {"rotary_base": 77}, r"rope_theta \(10000.0 to 77"),
    ],
)
def test_a_bad_save_is_refused_once_and_the_next_is_served(trainer, args, alter, settings, cause):
    trainer.save(1)
    record = starting_point("m", args).record
    trainer.save(2, alter, **settings)
    assert look(args, record) == {1: "serving", 2: "refused"}
    with pytest.raises(RefusedError, match=cause):
        history.pin(record, record.versions[-1].id)
    trainer.save(3)
    assert look(args, record) == {1: "ready", 2: "refused", 3: "serving"}


def test_a_save_with_another_tokenizer_is_refused(trainer, args):
    trainer.save(1)
    record = starting_point("m", args).record
    (tokenizer,) = trainer.save(2).glob("*tokenizer.model")
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"tion", b"tiom"))
    assert look(args, record) == {1: "serving", 2: "refused"}
    assert "more than its weights: tokenizer" in record.versions[-1].error


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("value", ["nan", "-inf"])
def test_a_value_that_is_not_finite_is_found_in_every_dtype(trainer, args, dtype, value):
    def store(last_value):
        def alter(tensors):
            next(tensor for name, tensor in tensors.items() if "linear_fc2" in name).view(-1)[-1] = last_value
            tensors.update({name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()})

        return alter

    trainer.save(1, store(-torch.finfo(getattr(torch, dtype)).max)), trainer.save(2, store(float(value)))
    assert look(args, starting_point("m", args).record) == {1: "serving", 2: "refused"}


def test_a_run_that_goes_back_after_diverging_is_followed(trainer, args):
    trainer.save(1), trainer.save(30, with_nan)
    record = starting_point("m", args).record
    trainer.save(20)
    assert look(args, record) == {1: "ready", 20: "serving", 30: "refused"}
    trainer.delete(30), trainer.save(30)
    assert look(args, record) == {1: "ready", 20: "ready", 30: "serving"}


def test_a_save_that_is_deleted_while_it_is_read_is_not_listed(trainer, args):
    trainer.save(1)
    record = starting_point("m", args).record
    trainer.save(2)
    run = FollowedRun(args, progress=lambda done, total: trainer.path(2).exists() and trainer.delete(2))
    assert run.next_version(record) is None


def test_an_outage_of_the_store_refuses_nothing(trainer, args, failing_disk):
    trainer.save(1)
    record = starting_point("m", args).record
    trainer.save(2)
    with failing_disk(trainer.path(2)), pytest.raises(SourceUnavailableError):
        FollowedRun(args).next_version(record)
    assert look(args, record) == {1: "ready", 2: "serving"}


def test_a_model_waits_for_the_first_save(trainer, args):
    with pytest.raises(SourceUnavailableError, match="no finished checkpoint yet"):
        starting_point("m", args)
    trainer.leave_half_written(1)
    with pytest.raises(SourceUnavailableError, match="no finished checkpoint yet"):
        starting_point("m", args)


@pytest.fixture(params=["disk", "bucket"])
def pinned(request, trainer, args):
    """The `args` of a model whose record has the steps 1 to 3, and a pin on the second."""
    if request.param == "bucket":
        request.getfixturevalue("s3")
        args = args.model_copy(update={"cache_dir": "s3://models/cache"})
    trainer.save(1)
    record = starting_point("m", args).record
    for step in (2, 3):
        trainer.save(step)
        look(args, record)
    history.roll_back(record)
    look(args, record)
    return args


def test_a_restart_comes_up_on_the_pin_though_the_run_is_gone_and_the_cache_was_pruned(trainer, pinned, monkeypatch):
    shutil.rmtree(trainer.folder)
    monkeypatch.setattr("nemoserve.conversion.pruning.RESERVATION_S", 0)
    monkeypatch.setattr("nemoserve.conversion.bucket_cache.IN_USE_FOR_S", -60)
    cache = open_cache(pinned.cache_dir)
    assert len(cache.prune(-60)) == 1
    model, record = starting_point("m", pinned)
    assert record.start_version.step == 2
    assert model.cache_name == record[record.pinned].model


def test_another_model_on_the_same_run_has_a_pin_of_its_own(pinned):
    assert starting_point("other", pinned).record.start_version.step == 3


def test_a_pinned_version_that_is_lost_is_converted_again_or_missed_aloud(trainer, pinned, monkeypatch):
    monkeypatch.setattr("nemoserve.conversion.pruning.RESERVATION_S", 0)
    cache = open_cache(pinned.cache_dir)
    name = starting_point("m", pinned).model.cache_name
    assert cache.remove_if_unused(name)
    assert starting_point("m", pinned).model.cache_name == name
    assert cache.remove_if_unused(name)
    trainer.delete(2)
    with pytest.raises(ConfigError, match=r"pinned version 2-.* is gone.*drop the pin by deleting"):
        starting_point("m", pinned)


def test_a_record_of_a_later_format_is_refused(trainer, args, tmp_path):
    trainer.save(1)
    look(args, starting_point("m", args).record)
    (path,) = (tmp_path / "cache/v1/versions").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(OutputError, match="Upgrade nemoserve"):
        starting_point("m", args)


def test_a_model_that_follows_nothing_has_one_version_named_by_its_content(tmp_path):
    copy = shutil.copy(ZARR.path, tmp_path / "copy.nemo")
    records = [starting_point("m", ModelArgs(checkpoint=str(path))).record for path in (ZARR.path, copy)]
    assert records[0].serving == records[1].serving


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"follow": "often"}, "true, false, or a mapping"),
        ({"follow": {"evry_s": 3}}, "Did you mean 'every_s'"),
        ({"follow": {"keep": 0}}, "follow.keep"),
        ({"follow": True, "weight_storage": "memory"}, "leave weight_storage out"),
        ({"follow": True, "device": "neuron"}, "Neuron"),
    ],
)
def test_a_mistake_in_follow_is_named(more, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(ModelArgs, {"checkpoint": "run"} | more)


def test_check_says_that_a_model_will_wait_for_its_run(trainer, tmp_path, capsys):
    config = single_model_config("m", {"checkpoint": str(trainer.folder), "follow": True}, "127.0.0.1", 0)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    status, printed = run_cli(capsys, "check", tmp_path / "config.yaml")
    assert status == 0, printed
    assert "will wait for the run's first checkpoint" in printed
