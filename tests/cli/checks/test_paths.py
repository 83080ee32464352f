"""`nemoserve check` on the files, folders and Hub ids that a config names."""

import httpx
import huggingface_hub
import pytest


@pytest.fixture
def add_to_hub(monkeypatch):
    """Replaces the Hub with an empty one, and is a function that adds a repository to it."""
    repositories = []

    def model_info(repository, timeout):
        if repository not in repositories:
            response = httpx.Response(404, request=httpx.Request("GET", "http://hub.invalid"))
            raise huggingface_hub.errors.RepositoryNotFoundError("404", response=response)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    return repositories.append


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"checkpoint": "examples/atlsa.nemo"}, "does not exist. Did you mean 'atlas.nemo'?"),
        ({"checkpoint": "exampels/atlas.nemo"}, "Did you mean 'examples'?"),
        ({"tokenizer": "/no/tokenizer"}, "args.tokenizer: /no does not exist"),
        ({"cache_dir": "/dev/null/cache"}, "args.cache_dir"),
        ({"adapters": {"x": "examples/adapters/pirat.nemo"}}, "Did you mean 'pirate.nemo'?"),
    ],
)
def test_a_missing_path_is_a_mistake(check, args, expected):
    status, printed = check(**args)
    assert status == 1
    assert expected in printed


@pytest.mark.parametrize(
    ("args", "meant"),
    [
        ({"checkpoint": "exmples/atlas"}, "examples/atlas.nemo"),
        ({"adapters": {"x": "Examples/adaptors"}}, "examples/adapters"),
        ({"tokenizer": "exmples/retrieval"}, "examples/retrieval"),
    ],
)
def test_a_mistyped_relative_path_is_not_taken_for_a_hub_id(check, args, meant):
    status, printed = check(**args)
    assert status == 1
    assert f"Did you mean {meant!r}?" in printed


def test_a_hub_id_that_resembles_a_local_path_passes_if_the_hub_has_it(check, add_to_hub):
    add_to_hub("exmples/atlas")
    status, printed = check(checkpoint="exmples/atlas")
    assert status == 0
    assert "will be fetched from the Hub" in printed


def test_an_id_that_the_hub_lacks_is_a_warning(check, add_to_hub):
    status, printed = check(checkpoint="nobody/nothing")
    assert status == 0
    assert "warning: atlas: args.checkpoint: nobody/nothing is no local path, and the Hugging Face Hub shows" in printed


def test_a_missing_path_names_the_flag_that_skips_it(check):
    status, printed = check(checkpoint="/checkpoints/llama.nemo")
    assert status == 1
    assert "--for-cluster" in printed


def test_a_path_that_cannot_be_looked_at_is_not_called_missing(check, tmp_path):
    loop = tmp_path / "loop.nemo"
    loop.symlink_to(loop)
    _, printed = check(checkpoint=str(loop))
    assert f"Cannot read {loop}: Too many levels of symbolic links" in printed


def test_a_cache_in_a_bucket_is_looked_at_and_not_written_to(check, s3):
    status, printed = check(cache_dir="s3://models/cache")
    assert status == 0, printed
    assert "may also write to s3://models/cache" in printed
    assert s3.find("models") == []


def test_a_cache_in_a_bucket_that_refuses_access_is_a_mistake(check, s3, s3_gate):
    s3_gate.refuse = lambda request: 403
    status, printed = check(cache_dir="s3://models/cache")
    assert status == 1
    assert "args.cache_dir: Access to s3://models/cache was refused" in printed
