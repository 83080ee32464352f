"""Mixed traffic, disconnects and adapter swaps on real vLLM: every answer is checked, and memory is watched.

scripts/isolated python -m benchmarks.soak [--minutes N]
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import openai
import tritonclient.grpc.aio as grpcclient

from benchmarks.load import KEY, print_heading, print_row, session
from benchmarks.peers import application, resident_mb, serving
from tests.support.ray_cluster import titled
from tests.support.references import ATLAS, CHECKPOINTS, Reference, edit_adapter_weights, pack
from tests.support.triton_inputs import inputs_for, texts

ADMIN_KEY = "soak-admin"
CLIENTS, THINKING_S, SWAP_S = 8, 0.5, 5
TUNED = {name: Reference(f"atlas-{name}") for name in ("json", "pirate")}
ANSWERS = {"atlas": ATLAS} | {f"atlas:{name}": each for name, each in TUNED.items()}
PARTS = {"Ingress": "ray::ServeReplica:nemoserve", "Converter": "ray::ServeReplica:atlas:Converter"}
PARTS |= {"Replicas and engines": "ray::ServeReplica:atlas:Replica"}


class Traffic:
    def __init__(self, service, http, triton, scratch):
        self.service, self.http, self.triton, self.scratch = service, http, triton, scratch
        self.openai = openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key=KEY, max_retries=0)
        self.chance, self.serial = random.Random(0), itertools.count(1)
        self.done, self.errors = Counter(), Counter()
        self.embedding = None

    def pick(self, kind):
        model, reference = self.chance.choice(list(ANSWERS.items()))
        return model, self.chance.choice(reference.expected[kind])

    async def ask(self, model, messages):
        reply = await self.openai.chat.completions.create(model=model, messages=messages, temperature=0)
        return reply.choices[0].message.content

    async def chat(self):
        model, chat = self.pick("chats")
        assert await self.ask(model, chat["messages"]) == chat["answer"]

    async def streamed_chat(self):
        model, chat = self.pick("chats")
        events = await self.openai.chat.completions.create(
            model=model, messages=chat["messages"], temperature=0, stream=True
        )
        assert "".join([each.choices[0].delta.content or "" async for each in events]) == chat["answer"]

    async def triton_http(self):
        model, prompt = self.pick("prompts")
        body = {"text_input": prompt["prompt"], "max_tokens": 16}
        async with self.http.post(f"/v2/models/{model}/generate", json=body) as reply:
            assert (await reply.json())["text_output"] == prompt["greedy_text"]

    async def triton_grpc(self):
        model, prompt = self.pick("prompts")
        inputs = inputs_for(grpcclient, prompts=prompt["prompt"], max_tokens=16)
        reply = await self.triton.infer(model, inputs, headers={"authorization": f"Bearer {KEY}"})
        assert texts(reply.as_numpy("outputs")) == [prompt["greedy_text"]]

    async def embed(self):
        vector = (await self.openai.embeddings.create(model="embedder", input="Paris")).data[0].embedding
        self.embedding = self.embedding or vector
        assert np.allclose(vector, self.embedding, atol=1e-3)

    async def disconnect(self):
        """At any moment of a long answer, streamed or not."""
        body = {"model": self.pick("chats")[0], "prompt": "a", "max_tokens": 200, "ignore_eos": True}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.chance.uniform(0, 0.2)):
                body["stream"] = self.chance.random() < 0.5
                async with self.http.post("/v1/completions", json=body, raise_for_status=True) as reply:
                    await reply.read()

    async def swapped_adapter(self):
        """It is one adapter or the other, whenever it is replaced, and never the base."""
        chats = [each.expected["chats"][0] for each in TUNED.values()]
        assert await self.ask("atlas:swapped", chats[0]["messages"]) in [each["answer"] for each in chats]

    async def swap(self):
        """Each upload is a version never seen before, so that the old ones have to be freed."""
        serial = next(self.serial)
        reference, folder = list(TUNED.values())[serial % 2], self.scratch / "adapter"
        shutil.rmtree(folder, ignore_errors=True)
        scale = 1 + serial * 1e-6
        edit_adapter_weights(reference.unpacked(folder), lambda state: {k: v.float() * scale for k, v in state.items()})
        body, headers = (
            pack(folder, self.scratch / "adapter.nemo").read_bytes(),
            {"Authorization": f"Bearer {ADMIN_KEY}"},
        )
        async with self.http.put("/v1/models/atlas/adapters/swapped", data=body, headers=headers) as reply:
            assert reply.ok, await reply.text()
        chat = reference.expected["chats"][0]
        assert await self.ask("atlas:swapped", chat["messages"]) == chat["answer"]

    async def repeat(self, actions, pause_s, until):
        while time.monotonic() < until:
            action = self.chance.choice(actions)
            try:
                await asyncio.wait_for(action(), 120)
                self.done[action.__name__] += 1
            except Exception as error:
                self.errors[f"{action.__name__}: {error!r:.300}"] += 1
            await asyncio.sleep(self.chance.uniform(0, 2 * pause_s))


async def soak(service, scratch, minutes):
    parts = {name: titled(service.process, title) for name, title in PARTS.items()} | {"All": [service.process]}
    async with (
        session(base_url=service.url) as http,
        grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as triton,
    ):
        traffic = Traffic(service, http, triton, scratch)
        await traffic.swap()
        names = "chat streamed_chat triton_http triton_grpc embed disconnect swapped_adapter".split()
        start, mixed = time.monotonic(), [getattr(traffic, name) for name in names]
        loops = [([traffic.swap], SWAP_S), *[(mixed, THINKING_S)] * CLIENTS]
        running = asyncio.gather(*(traffic.repeat(*each, start + 60 * minutes) for each in loops))
        print_heading("Minute", "Requests", "Errors", *(f"{name}, MB" for name in parts))
        for step in range(1, 11):
            await asyncio.sleep(start + 6 * minutes * step - time.monotonic())
            sizes = [f"{resident_mb(each):,.0f}" for each in parts.values()]
            print_row(f"{minutes * step / 10:g}", traffic.done.total(), traffic.errors.total(), *sizes)
        await running
    print(f"\nDone: {dict(traffic.done)}\nErrors: {dict(traffic.errors)}")
    return traffic.errors.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (adapters := Path(name, "adapters")).mkdir()
        atlas = {"checkpoint": str(ATLAS.path), "adapter_dir": str(adapters), "autoscaling": {"min_replicas": 2}}
        atlas |= {"adapters": {name: str(each.path) for name, each in TUNED.items()}, "engine": {"max_cpu_loras": 32}}
        embedder = {"checkpoint": str(CHECKPOINTS / "nemo2-llama-embedding/checkpoint")}
        small = {"dtype": "float32", "cpus_per_worker": 0.5, "gpu_fraction": 0.3}
        models = application("atlas", atlas | small), application("embedder", embedder | small)
        with serving(*models, NEMOSERVE_ADMIN_KEYS=ADMIN_KEY) as service:
            service.wait_for_replicas("atlas", 2)
            service.wait_for_replicas("embedder", 1)
            errors = asyncio.run(soak(service, Path(name), options.minutes))
            left = {
                model: (each["in_flight"], each["retried"], each["last_error"])
                for model, each in service.models().items()
            }
            print(f"In flight, retried and the last error at the end: {left}")
    raise SystemExit(bool(errors))


if __name__ == "__main__":
    main()
