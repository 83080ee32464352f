"""OpenAI's and Anthropic's own clients on vLLM, with a replica that is lost again and again."""

import json
from importlib import import_module
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
import pytest_asyncio

from nemoserve.engine.requests import asgi_call
from nemoserve.protocol.calls import INFERENCE_PATHS
from nemoserve_ray.ingress.http_app import http_app
from tests.support.engine_behind_ingress import served

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = "What is the weather in Paris?"
MESSAGES = [{"role": "user", "content": QUESTION}]
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Tokyo"]}, "unit": {"enum": ["celsius", "kelvin"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOL = {"name": "weather", "description": "Get the weather.", "strict": True}
NOT_SERVED = {
    "/docs": "It is a viewer that loads scripts from another site.",
    "/docs/oauth2-redirect": "The same.",
    "/redoc": "The same.",
    "/load": "It is about one replica. /status has the service's load.",
    "/kv_event_sources": "It gives the addresses of one replica's sockets.",
    "/scale_elastic_ep": "It would change a replica behind Serve's back.",
    "/is_scaling_elastic_ep": "The same.",
    "/v1/systemone": "One request makes any number of others, which the limits on its size would not see.",
}
ONLY_WITH_SCALE_OUT = ("/render", "/derender", "/inference/v1/")  # They are for a router that does our ingress's job.


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started():
    engine = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    async with served(checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512, engine=engine) as service:
        yield service


@pytest.fixture
def service(started):
    started.die_after_frames = None
    started.frames.clear()
    return started


async def chat(service, **fields):
    options = {"max_tokens": 80, "temperature": 0, "stream_options": {"include_usage": True}} | fields
    async with service.openai.chat.completions.stream(model="m", messages=MESSAGES, **options) as stream:
        answer = await stream.get_final_completion()
    message = answer.choices[0].message
    text = message.tool_calls[0].function.arguments if message.tool_calls else message.content
    return text, answer.usage.prompt_tokens, answer.usage.completion_tokens


async def chat_cut_short(service, **fields):
    """The client's helper raises for an answer that ends at `max_tokens`."""
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | fields
    *chunks, last = [
        chunk async for chunk in await service.openai.chat.completions.create(model="m", messages=MESSAGES, **options)
    ]
    scored = [
        token.token for chunk in chunks if chunk.choices[0].logprobs for token in chunk.choices[0].logprobs.content
    ]
    assert "".join(scored) == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return scored, last.usage.prompt_tokens, last.usage.completion_tokens


async def responses(service, **fields):
    options = {"max_output_tokens": 80, "temperature": 0} | fields
    events = [
        event
        async for event in await service.openai.responses.create(model="m", input=QUESTION, stream=True, **options)
    ]
    answer = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].response.id, events[0].response.created_at) == (answer.id, answer.created_at)
    added = [event.item for event in events if event.type == "response.output_item.added"]
    assert [(item.id, getattr(item, "call_id", None)) for item in answer.output] == [
        (item.id, getattr(item, "call_id", None)) for item in added
    ]
    assert {event.item_id for event in events if hasattr(event, "item_id")} == {item.id for item in added}
    text = "".join(event.delta for event in events if event.type.endswith(".delta"))
    return text, answer.usage.input_tokens, answer.usage.output_tokens


async def messages(service, **fields):
    options = {"max_tokens": 80, "extra_body": {"temperature": 0}} | fields
    async with service.anthropic.messages.stream(model="m", messages=MESSAGES, **options) as stream:
        answer = await stream.get_final_message()
    (block,) = answer.content
    prompt_tokens = answer.usage.input_tokens + (answer.usage.cache_read_input_tokens or 0)
    prompt_tokens += answer.usage.cache_creation_input_tokens or 0
    return block.text if block.type == "text" else json.dumps(block.input), prompt_tokens, answer.usage.output_tokens


TEXT = [
    (chat_cut_short, {"max_tokens": 8, "logprobs": True}),
    (responses, {"max_output_tokens": 8}),
    (messages, {"max_tokens": 8}),
]
TOOL_CALLS = [
    (
        chat,
        {
            "tools": [{"type": "function", "function": TOOL | {"parameters": PLACE}}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
        },
    ),
    (
        responses,
        {
            "tools": [TOOL | {"type": "function", "parameters": PLACE}],
            "tool_choice": {"type": "function", "name": "weather"},
        },
    ),
    (messages, {"tools": [TOOL | {"input_schema": PLACE}], "tool_choice": {"type": "tool", "name": "weather"}}),
]
SCHEMAS = [
    (chat, {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}}),
    (responses, {"text": {"format": {"type": "json_schema", "name": "place", "schema": PLACE}}}),
    (messages, {"output_config": {"format": {"type": "json_schema", "schema": PLACE}}}),
]


@pytest.mark.parametrize(("ask", "fields"), [*TEXT, *TOOL_CALLS, *SCHEMAS])
async def test_a_stream_that_loses_its_replica_every_few_tokens_is_the_same(service, ask, fields):
    undisturbed = await ask(service, **fields)
    if fields.keys() & {"tools", "response_format", "text", "output_config"}:
        assert json.loads(undisturbed[0]).keys() == {"city", "unit"}
    resumed_before = service.model.resumed
    service.die_after_frames = 2
    assert await ask(service, **fields) == undisturbed
    assert service.model.resumed - resumed_before >= 2
    assert (service.frames[-1].prompt_tokens, service.frames[-1].output_tokens) == undisturbed[1:]


async def test_a_stream_that_cannot_go_on_raises_in_each_client(service):
    service.die_after_frames = 3
    with pytest.raises(openai.APIError, match="presence_penalty"):
        await responses(service, extra_body={"presence_penalty": 0.5})
    with pytest.raises(anthropic.APIError, match="next_years_option"):
        await messages(service, extra_body={"next_years_option": 1})


@pytest.mark.parametrize("fields", [{"previous_response_id": "resp_1"}, {"background": True}])
async def test_stored_state_is_refused(service, fields):
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        await service.openai.responses.create(model="m", input=QUESTION, **fields)


async def test_vllms_errors_come_in_anthropics_shape(service):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await service.anthropic.messages.create(model="m", messages=MESSAGES, max_tokens=-1)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


async def test_the_smaller_routes_answer(service):
    body = {"model": "m", "max_tokens": 4, "temperature": 0}
    async with httpx.AsyncClient(base_url=service.url, timeout=600, trust_env=False) as http:
        single = (await http.post("/v1/chat/completions", json=body | {"messages": MESSAGES})).json()
        batched = (await http.post("/v1/chat/completions/batch", json=body | {"messages": [MESSAGES] * 2})).json()
        invoked = (await http.post("/invocations", json=body | {"messages": MESSAGES, "model": None})).json()
        assert "<|im_start|>" in (await http.get("/tokenizer_info")).json()["chat_template"]
    texts = [choice["message"]["content"] for answer in (single, batched, invoked) for choice in answer["choices"]]
    assert texts == texts[:1] * 4
    counted = await service.anthropic.messages.count_tokens(model="m", messages=MESSAGES)
    assert counted.input_tokens == single["usage"]["prompt_tokens"]


async def test_an_answer_that_is_not_streamed_reports_its_tokens_as_it_goes(service, monkeypatch):
    monkeypatch.setattr(asgi_call, "_USAGE_REPORT_INTERVAL_S", 0.01)
    answer = await service.openai.completions.create(
        model="m", prompt="a", n=2, max_tokens=12, extra_body={"ignore_eos": True}
    )
    counts = [frame.output_tokens for frame in service.frames]
    assert counts[-1] == answer.usage.completion_tokens == 24
    assert any(0 < count < 24 for count in counts)


def paths_of(routes):
    for route in routes:
        included = getattr(route, "original_router", None)
        yield from paths_of(included.routes) if included else [route.path]


async def test_each_route_of_vllms_is_served_or_left_out_for_a_reason(service):
    vllms = {*paths_of(service.engine.app.routes), *pooling_paths()}
    ours = {route.path for route in http_app({}).routes}
    unaccounted = {path for path in vllms - ours - NOT_SERVED.keys() if not any(map(path.count, ONLY_WITH_SCALE_OUT))}
    assert unaccounted == set()
    assert vllms >= {*INFERENCE_PATHS, *NOT_SERVED}


def pooling_paths():
    """A model that generates has none of these."""
    root = Path(import_module("vllm.entrypoints.pooling").__file__).parent
    for module in root.glob("*/api_router.py"):
        yield from paths_of(import_module(f"vllm.entrypoints.pooling.{module.parent.name}.api_router").router.routes)
