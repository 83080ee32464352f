"""Clients of a model that follows a run."""

from typing import NamedTuple

from tests.support.load import steady_load
from tests.support.ray_cluster import events, wait_for
from tests.support.references import ZARR
from tests.support.training_runs import step_of_version

ADMIN_KEY = "admin-key"
AS_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
# Longer than a block of the prefix cache, so that blocks of older weights would be found.
PROMPT_IDS = (ZARR.expected["prompts"][0]["input_ids"] * 40)[:140]


class Answer(NamedTuple):
    step: int
    token_ids: tuple


def following(trainer, **more):
    return {"checkpoint": str(trainer.folder), "follow": {"every_s": 0.5, "keep": 2}, "dtype": "float32"} | more


def ask(service, model, tokens=48):
    """Stream an answer, which must be whole."""
    body = {"model": model, "prompt": PROMPT_IDS, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with service.http.stream(
        "POST", "/v1/completions", json=body | {"stream": True, "return_token_ids": True}
    ) as reply:
        assert reply.status_code == 200, reply.read()
        *chunks, end = events(reply.iter_lines())
    assert end == "[DONE]", end
    token_ids = tuple(token for chunk in chunks for token in chunk["choices"][0]["token_ids"])
    assert len(token_ids) == tokens
    return Answer(step_of_version(reply.headers["X-Model-Version"]), token_ids)


def streaming_load(service, model, clients):
    return steady_load(lambda: ask(service, model), clients)


def versions(service, model):
    return {entry["step"]: entry for entry in service.http.get(f"/v1/models/{model}/versions").json()["data"]}


def wait_for_state(service, model, step, state):
    def entry_in_that_state():
        entry = versions(service, model).get(step)
        assert not entry or "refused" not in {entry["state"]} - {state}, entry
        return entry if entry and entry["state"] == state else None

    return wait_for(entry_in_that_state, lambda: versions(service, model))
