"""A bucket that fails or refuses is never taken for one that holds nothing."""

import pytest

from nemoserve import convert
from nemoserve.checkpoint.source import locate
from nemoserve.errors import ConfigError, SourceUnavailableError
from tests.support.references import Reference
from tests.support.stores import S3_MAX_ATTEMPTS

ONLY_NAMES_ITS_TOKENIZER = Reference("nemo1-llama31-torchdist")
FILES_OF_A_RUN = {"context/model.yaml", "weights/.metadata"}


def is_listing(request):
    return "list-type" in request.args


def put_run(s3):
    for name in FILES_OF_A_RUN:
        s3.pipe(f"models/run/{name}", b"content")


def request_paths_of_objects(s3):
    return {f"/{key}" for key in s3.find("models")}


@pytest.mark.parametrize("status", [500, 503])
def test_a_bucket_that_is_down_is_tried_as_often_as_its_client_is_told_to(status, s3, s3_gate):
    s3_gate.refuse = lambda request: status
    with pytest.raises(SourceUnavailableError, match=r"Cannot read s3://models/m\.nemo"):
        locate("s3://models/m.nemo")
    assert len(s3_gate.refused) == S3_MAX_ATTEMPTS


def test_a_read_that_keeps_failing_is_retried_only_by_the_client(s3, s3_gate):
    s3.pipe("models/m.nemo", b"content")
    blob = locate("s3://models/m.nemo").content
    s3_gate.refuse = lambda request: 500
    with pytest.raises(SourceUnavailableError):
        blob.read()
    assert len(s3_gate.refused) == S3_MAX_ATTEMPTS


def test_a_read_that_fails_once_succeeds(s3, s3_gate):
    s3.pipe("models/m.nemo", b"content")
    blob = locate("s3://models/m.nemo").content
    s3_gate.refuse = lambda request: None if s3_gate.refused else 503
    assert blob.read() == b"content"
    assert len(s3_gate.refused) == 1


@pytest.mark.parametrize("may_list", [False, True])
def test_a_forbidden_object_is_reported_as_refused(may_list, s3, s3_gate):
    s3.pipe("models/m.nemo", b"content")
    s3_gate.refuse = lambda request: None if may_list and is_listing(request) else 403
    with pytest.raises(ConfigError, match=r"Access to s3://models/m\.nemo was refused"):
        locate("s3://models/m.nemo")


@pytest.mark.parametrize(("status", "error"), [(403, ConfigError), (500, SourceUnavailableError)])
def test_a_subfolder_that_cannot_be_listed_is_named_in_the_error(status, error, s3, s3_gate):
    put_run(s3)
    s3_gate.refuse = lambda request: status if request.args.get("prefix") == "run/weights/" else None
    with pytest.raises(error, match="s3://models/run/weights"):
        locate("s3://models/run")


def test_neighbours_that_cannot_be_listed_now_are_not_taken_to_be_absent(s3, s3_gate):
    s3.pipe("models/run/m.nemo", b"content")
    s3_gate.refuse = lambda request: 500 if is_listing(request) else None
    with pytest.raises(SourceUnavailableError):
        locate("s3://models/run/m.nemo")


def test_credentials_that_may_read_but_not_list_get_the_checkpoint_and_its_tokenizer(s3, s3_gate, tmp_path):
    s3.put(str(ONLY_NAMES_ITS_TOKENIZER.tokenizer), "models/run", recursive=True)
    s3.put(str(ONLY_NAMES_ITS_TOKENIZER.path), "models/run/m.nemo")
    readable = request_paths_of_objects(s3)
    s3_gate.refuse = lambda request: None if request.path in readable else 403
    converted = convert("s3://models/run/m.nemo", tmp_path / "out")
    assert ONLY_NAMES_ITS_TOKENIZER.logit_error(converted) < 1e-3


@pytest.mark.parametrize("location", ["s3://models/run", "s3://models/run/weights"])
def test_credentials_that_are_confined_to_a_prefix_find_the_checkpoint_there(location, s3, s3_gate):
    put_run(s3)
    readable = request_paths_of_objects(s3)

    def refuse_outside_the_prefix(request):
        lists_the_prefix = request.args.get("prefix", "").startswith("run/")
        return None if request.path in readable or lists_the_prefix else 403

    s3_gate.refuse = refuse_outside_the_prefix
    assert locate(location).content.keys() == FILES_OF_A_RUN
