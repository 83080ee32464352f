"""The soak test's requests. Each kind is a method that sends one, and fails if the answer is not the known one."""

import asyncio
import contextlib
import itertools
import random
import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Literal

import aiohttp
import numpy as np
import openai
import tritonclient.grpc.aio as grpcclient
from openai.types.chat import ChatCompletionMessageParam

from benchmarks.load import API_KEY
from nemoserve.json_types import JsonObject
from tests.support.references import ATLAS, Reference, edit_adapter_weights, pack
from tests.support.triton_inputs import inputs_for, texts

ADMIN_KEY = "soak-admin"
ADAPTERS = {name: Reference(f"atlas-{name}") for name in ("json", "pirate")}
REFERENCES = {"atlas": ATLAS} | {f"atlas:{name}": reference for name, reference in ADAPTERS.items()}
REQUEST_TIMEOUT_S = 120

Action = Callable[[], Awaitable[None]]


class MixedTraffic:
    """Clients of the models `atlas` and `embedder`, and a tally of how their requests ended."""

    def __init__(
        self, url: str, http: aiohttp.ClientSession, triton: grpcclient.InferenceServerClient, scratch: Path
    ) -> None:
        self.done: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._http = http
        self._triton = triton
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
        self._scratch = scratch
        self._rng = random.Random(0)
        self._versions = itertools.count(1)
        self._first_embedding: list[float] | None = None

    @property
    def client_actions(self) -> list[Action]:
        """All but `swap`, which is an administrator's."""
        return [
            self.chat,
            self.streamed_chat,
            self.triton_http,
            self.triton_grpc,
            self.embed,
            self.disconnect,
            self.swapped_adapter,
        ]

    async def repeat(self, actions: Sequence[Action], mean_pause_s: float, deadline: float) -> None:
        """Act as one client, which picks each of its actions at random."""
        while time.monotonic() < deadline:
            action = self._rng.choice(actions)
            try:
                await asyncio.wait_for(action(), REQUEST_TIMEOUT_S)
                self.done[action.__name__] += 1
            except Exception as error:
                self.errors[f"{action.__name__}: {error!r:.300}"] += 1
            await asyncio.sleep(self._rng.uniform(0, 2 * mean_pause_s))

    async def chat(self) -> None:
        model, chat = self._pick_example("chats")
        assert await self._ask(model, chat["messages"]) == chat["answer"]

    async def streamed_chat(self) -> None:
        model, chat = self._pick_example("chats")
        events = await self._openai.chat.completions.create(
            model=model, messages=chat["messages"], temperature=0, stream=True
        )
        pieces = [event.choices[0].delta.content or "" async for event in events]
        assert "".join(pieces) == chat["answer"]

    async def triton_http(self) -> None:
        model, prompt = self._pick_example("prompts")
        body = {"text_input": prompt["prompt"], "max_tokens": 16}
        async with self._http.post(f"/v2/models/{model}/generate", json=body) as reply:
            assert (await reply.json())["text_output"] == prompt["greedy_text"]

    async def triton_grpc(self) -> None:
        model, prompt = self._pick_example("prompts")
        inputs = inputs_for(grpcclient, prompts=prompt["prompt"], max_tokens=16)
        reply = await self._triton.infer(model, inputs, headers={"authorization": f"Bearer {API_KEY}"})
        assert texts(reply.as_numpy("outputs")) == [prompt["greedy_text"]]

    async def embed(self) -> None:
        reply = await self._openai.embeddings.create(model="embedder", input="Paris")
        embedding = reply.data[0].embedding
        self._first_embedding = self._first_embedding or embedding
        assert np.allclose(embedding, self._first_embedding, atol=1e-3)

    async def disconnect(self) -> None:
        """At any moment of a long answer, streamed or not."""
        model, _ = self._pick_example("chats")
        patience_s = self._rng.uniform(0, 0.2)
        is_streamed = self._rng.random() < 0.5
        body = {"model": model, "prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": is_streamed}
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(patience_s),
                self._http.post("/v1/completions", json=body, raise_for_status=True) as reply,
            ):
                await reply.read()

    async def swapped_adapter(self) -> None:
        """It is one adapter or the other, whenever it is replaced, and never the base."""
        chats = [reference.expected["chats"][0] for reference in ADAPTERS.values()]
        answer = await self._ask("atlas:swapped", chats[0]["messages"])
        assert answer in [chat["answer"] for chat in chats]

    async def swap(self) -> None:
        """Replace the adapter `swapped` with the other one, which must answer from then on."""
        version = next(self._versions)
        reference = list(ADAPTERS.values())[version % len(ADAPTERS)]
        archive = self._new_version(reference, version)
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        async with self._http.put("/v1/models/atlas/adapters/swapped", data=archive, headers=headers) as reply:
            assert reply.ok, await reply.text()
        chat = reference.expected["chats"][0]
        assert await self._ask("atlas:swapped", chat["messages"]) == chat["answer"]

    def _new_version(self, adapter: Reference, version: int) -> bytes:
        """The same answers from weights that were never seen before, so that the old versions have to be freed."""
        folder = self._scratch / "adapter"
        shutil.rmtree(folder, ignore_errors=True)
        adapter.unpacked(folder)
        scale = 1 + version * 1e-6
        edit_adapter_weights(folder, lambda state: {key: weight.float() * scale for key, weight in state.items()})
        archive = self._scratch / "adapter.nemo"
        pack(folder, archive)
        return archive.read_bytes()

    def _pick_example(self, kind: Literal["chats", "prompts"]) -> tuple[str, JsonObject]:
        """A model's name, and one of the inputs for which its answer is known."""
        model, reference = self._rng.choice(list(REFERENCES.items()))
        return model, self._rng.choice(reference.expected[kind])

    async def _ask(self, model: str, messages: list[ChatCompletionMessageParam]) -> str | None:
        reply = await self._openai.chat.completions.create(model=model, messages=messages, temperature=0)
        return reply.choices[0].message.content
