"""A client's own `kv_transfer_params` name an address for the engine to dial."""

from pathlib import Path

import orjson
import pytest

from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.protocol.calls import Call, whole_answer
from tests.support.fake_engine import FakeEngine

PARAMS = {"kv_transfer_params": {"remote_host": "elsewhere"}}


@pytest.mark.parametrize(
    ("fields", "kept"),
    [(PARAMS, {}), ({"ec_transfer_params": {}}, {}), ({"vllm_xargs": PARAMS | {"a": 1}}, {"vllm_xargs": {"a": 1}})],
)
async def test_they_never_reach_the_engine(fields, kept):
    async def echo(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": (await receive())["body"]})

    engine = FakeEngine()
    engine.app = echo
    handler = RequestHandler(engine, EngineSpec(Path("/none"), {"model": "/weights"}, {}))
    _, body = await whole_answer(handler.answer(Call("/v1/completions", orjson.dumps({"prompt": "a"} | fields), "id")))
    assert orjson.loads(body) == {"prompt": "a"} | kept
