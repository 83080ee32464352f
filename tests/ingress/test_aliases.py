"""Aliases and splits, on every route."""

from collections import Counter

import orjson
import pytest
import yaml

from nemoserve.config import IngressArgs, parse
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.names import ModelNames
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.serve_config import single_model_config
from tests.ingress.helpers import RUNNING, client_of_app, complete, json_frame, set_state
from tests.support.references import ATLAS, run_cli

HUB_NAME = "meta-llama/Llama-3.1 70B:é"
ALIASES = {HUB_NAME: "a", "prod": {"a": 90, "b": 10, "off": 0}, "chained": "prod", "support": "a:support"}


async def say_which_model(call):
    choice = {"text": "", "finish_reason": "stop"}
    yield json_frame(orjson.dumps({"model": orjson.loads(call.body)["model"], "choices": [choice]}))


def models():
    served = {name: ServedModel(name, say_which_model, None) for name in ("a", "b", "off")}
    for model in served.values():
        set_state(model, RUNNING)
    return served


def names_with(aliases):
    return ModelNames(models(), parse(IngressArgs, {"aliases": aliases}).aliases)


def client_with(aliases, anonymous=()):
    return client_of_app(http_app(models(), IngressArgs(aliases=aliases, anonymous_triton_models=anonymous)))


async def test_an_alias_works_on_every_kind_of_route_and_the_answer_names_the_model():
    client = client_with(ALIASES)
    assert (await complete(client, model=HUB_NAME)).json()["model"] == "a"
    assert (await client.get(f"/v1/models/{HUB_NAME}")).json()["id"] == HUB_NAME
    assert (await client.get(f"/v1/models/{HUB_NAME}/versions")).status_code == 200
    assert (await client.get(f"/v2/models/{HUB_NAME}/versions/1/ready")).status_code == 200
    generated = await client.post(f"/v2/models/{HUB_NAME}/generate", json={"text_input": "x"})
    assert generated.json()["model_name"] == "a"
    listed = {entry["id"]: entry.get("targets") for entry in (await client.get("/v1/models")).json()["data"]}
    assert listed["chained"] == pytest.approx({"a": 0.9, "b": 0.1, "off": 0})
    assert listed.keys() == {"a", "b", "off", *ALIASES}


@pytest.mark.parametrize(("name", "found"), [("support", "a:support"), (f"{HUB_NAME}:x", "a:x"), ("a:x", "a:x")])
def test_an_adapter_may_be_a_target_or_follow_an_alias(name, found):
    assert names_with(ALIASES).find(name).name == found


def test_a_split_follows_its_weights_and_raising_one_moves_users_only_towards_it():
    before, after = (names_with({"prod": {"a": 100 - weight, "b": weight, "off": 0}}) for weight in (10, 30))
    requests = [{"user": f"user-{number}"} for number in range(3000)]
    moves = Counter((before.find("prod", request).name, after.find("prod", request).name) for request in requests)
    assert moves == pytest.approx({("a", "a"): 2100, ("a", "b"): 600, ("b", "b"): 300}, rel=0.15)


def test_a_conversation_stays_on_one_side():
    names = names_with({"prod": {"a": 1, "b": 1}})
    sides = set()
    for number in range(40):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Question {number}"}]
        later = [*messages, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        sides.add((names.find("prod", {"messages": messages}).name, names.find("prod", {"messages": later}).name))
    assert sides == {("a", "a"), ("b", "b")}


def test_a_split_may_take_over_the_name_of_one_of_its_models():
    names = names_with({"a": {"a": 1, "b": 1}})
    assert {names.find("a", {"user": number}).name for number in range(1, 40)} == {"a", "b"}
    assert names.find_base("a").name == "a"


@pytest.mark.parametrize(("aliases", "cause"), [({"x": "y", "y": "x"}, "x -> y -> x"), ({"x": "gone"}, "'gone'")])
async def test_an_alias_that_leads_nowhere_says_so_and_harms_no_other(aliases, cause):
    client = client_with(aliases)
    assert cause in (await complete(client, model="x")).json()["error"]["message"]
    assert cause in (await client.get("/status")).json()["aliases"]["x"]["error"]
    assert len((await client.get("/v1/models")).json()["data"]) == 3


@pytest.mark.parametrize("alias", ["a/b", "a:b"])
async def test_an_alias_is_not_open_because_its_name_begins_with_an_open_models(alias, monkeypatch):
    monkeypatch.setenv("NEMOSERVE_API_KEYS", "key")
    client = client_with({alias: "b"}, anonymous=["a"])
    assert (await client.get("/v2/models/a/ready")).status_code == 200
    assert (await client.get(f"/v2/models/{alias}/ready")).status_code == 401


@pytest.mark.parametrize("targets", [{"a": -1}, {"a": "90%"}, {"a": 0}, {}, None, ["a"], {"a": True}])
def test_targets_that_make_no_sense_are_refused(targets):
    with pytest.raises(ConfigError, match=r"args.aliases: "):
        names_with({"x": targets})


@pytest.mark.parametrize(
    ("aliases", "cause"),
    [
        ({"x": "y", "y": {"atlas": 1, "x": 1}}, "x -> y -> x"),
        ({"x": "x"}, "x -> x"),
        ({"x": "atlass"}, "Did you mean 'atlas'"),
        ({"x": "atlas:pirate"}, "no such adapter"),
    ],
)
def test_check_finds_cycles_and_unknown_targets(aliases, cause, tmp_path, capsys):
    config = single_model_config("atlas", {"checkpoint": str(ATLAS.path)}, "127.0.0.1", 0, aliases=aliases)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    status, printed = run_cli(capsys, "check", tmp_path / "config.yaml")
    assert status == 1
    assert cause in printed
