"""A thousand adapters under Zipf traffic on two replicas, beside one adapter and beside random routing.

scripts/isolated python -m benchmarks.adapters [--adapters N] [--rounds N] [--loaded N]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from ray.serve.request_router import RequestRouter

from benchmarks.load import session
from benchmarks.peers import TINY, application, resident_mb, routed_by, serving
from nemoserve import convert
from nemoserve.engine.vector_math import initialize_vector_math
from tests.support.ray_cluster import titled
from tests.support.references import LORA, ZARR, edit_config, pack

RANK, ALPHA, CLIENTS, TOKENS = 8, 16, 32, 64
PROMPT = ZARR.expected["prompts"][0]["input_ids"]
# NeMo's unfused adapters, each of which belongs to one Hugging Face module.
MODULES = {
    **{f"self_attn.{p}_proj": f"self_attention.adapter_layer.lora_unfused_kqv_adapter.{p}_adapter" for p in "qkv"},
    **{f"mlp.{p}_proj": f"mlp.adapter_layer.lora_unfused_hto4h_adapter.{p}_adapter" for p in ("gate", "up")},
    "self_attn.o_proj": "self_attention.adapter_layer.lora_dense_attention_adapter",
    "mlp.down_proj": "mlp.adapter_layer.lora_4htoh_adapter",
}


class RandomRouter(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [[replica] for replica in random.sample(candidate_replicas, len(candidate_replicas))]


class Adapters:
    """Random adapters, and the judge of whose answer an answer is. Neither goes through nemoserve's adapter code."""

    def __init__(self, scratch):
        import torch
        from transformers import AutoModelForCausalLM

        initialize_vector_math()
        self.torch = torch
        self.model = AutoModelForCausalLM.from_pretrained(convert(ZARR.path, scratch / "base"), dtype=torch.float32)
        self.weights = self.model.requires_grad_(False).state_dict()
        tuning = {"variant": "canonical", "adapter_dim": RANK, "alpha": ALPHA}
        self.template = edit_config(
            LORA.unpacked(scratch / "template"), peft={"peft_scheme": "lora", "lora_tuning": tuning}
        )

    def matrices(self, index):
        self.torch.manual_seed(index)
        for layer in range(self.model.config.num_hidden_layers):
            for module, nemo_name in MODULES.items():
                rows, columns = self.weights[key := f"model.layers.{layer}.{module}.weight"].shape
                a, b = self.torch.randn(RANK, columns) * 0.1, self.torch.randn(rows, RANK) * 0.1
                yield key, f"model.decoder.layers.{layer}.{nemo_name}", a, b

    def write(self, index, folder):
        state = {}
        for _, name, a, b in self.matrices(index):
            state |= {f"{name}.linear_in.weight": a, f"{name}.linear_out.weight": b}
        self.torch.save(state, self.template / "model_weights.ckpt")
        pack(self.template, folder / f"{index}.nemo")

    def is_answer_of(self, index, tokens):
        merged = {key: self.weights[key] + ALPHA / RANK * b @ a for key, _, a, b in self.matrices(index)}
        ids = self.torch.tensor([[*PROMPT, *tokens]])
        scores = self.torch.func.functional_call(self.model, merged, (ids,)).logits[0, len(PROMPT) - 1 : -1]
        return bool((scores.max(1).values - scores[range(len(tokens)), list(tokens)] < 1e-3).all())


async def send(service, model, indices, answers, clients=CLIENTS, tokens=TOKENS):
    """The seconds that all of them took, and each."""
    waiting, durations = iter(indices), []

    async def client(http):
        for index in waiting:
            body = {"model": f"{model}:{index}", "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
            start = time.perf_counter()
            async with http.post(
                "/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True}
            ) as reply:
                if reply.status != 200:
                    raise SystemExit(f"A request failed: {await reply.text()}")
                answers[index].add(tuple((await reply.json())["choices"][0]["token_ids"]))
            durations.append(time.perf_counter() - start)

    async with session(base_url=service.url) as http:
        start = time.perf_counter()
        await asyncio.gather(*(client(http) for _ in range(clients)))
        return time.perf_counter() - start, durations


def two_models(scratch, loaded):
    args = TINY | {"adapter_dir": str(scratch / "adapters"), "autoscaling": {"min_replicas": 2}}
    args["engine"] = {"max_cpu_loras": loaded}
    return application("affinity", args), application("random", args, **routed_by("benchmarks.adapters:RandomRouter"))


def measure(service, options, answers):
    def run(model, indices, **how):
        before = service.models()[model]["adapters"]["hits"]
        seconds, durations = asyncio.run(send(service, model, indices, answers, **how))
        return (
            len(indices) * TOKENS / seconds,
            (service.models()[model]["adapters"]["hits"] - before) / len(indices),
            durations,
        )

    ours = [each for name in ("affinity", "nemoserve") for each in titled(service.process, f"ray::ServeReplica:{name}")]
    run("affinity", [0] * 64)
    cold, warm = (statistics.median(run("affinity", range(1, 41), clients=1, tokens=1)[2]) for _ in range(2))
    print(f"To the first token: {cold * 1e3:.0f} ms cold, {warm * 1e3:.0f} ms warm\n")

    chance, weights = random.Random(0), [1 / rank for rank in range(1, options.adapters + 1)]
    print("| Round | One adapter, tokens/s | Zipf, ratio | Hit rate | Random routing: ratio | Hit rate | Resident MB |")
    print("|---" * 7 + "|")
    ratios = []
    for round_ in range(options.rounds):
        zipf = chance.choices(range(options.adapters), weights, k=options.requests)
        turns = {"one": ("affinity", [0] * len(zipf)), "affinity": ("affinity", zipf), "random": ("random", zipf)}
        results = {name: run(*turns[name]) for name in sorted(turns, reverse=bool(round_ % 2))}
        one = results["one"][0]
        ratios.append(results["affinity"][0] / one)
        cells = [f"{results[name][0] / one:.2f} | {results[name][1]:.0%}" for name in ("affinity", "random")]
        print(f"| {round_ + 1} | {one:.0f} | {' | '.join(cells)} | {resident_mb(ours):.0f} |", flush=True)
    print(f"\nMedian ratio to one adapter: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--requests", type=int, default=200, help="in each turn of a round")
    parser.add_argument("--loaded", type=int, default=64, help="`max_cpu_loras`; below the default, to force evictions")
    options = parser.parse_args()
    answers = defaultdict(set)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        adapters = Adapters(scratch)
        (scratch / "adapters").mkdir()
        for index in range(options.adapters):
            adapters.write(index, scratch / "adapters")
        with serving(*two_models(scratch, options.loaded), RAY_OVERRIDE_RESOURCES='{"CPU": 4}') as service:
            for model in ("affinity", "random"):
                service.wait_for_replicas(model, 2)
                service.wait_until(model, lambda status: status["adapters"]["ready"] == options.adapters)
            measure(service, options, answers)
        wrong = sum(not adapters.is_answer_of(index, tokens) for index in answers for tokens in answers[index])
        # The judge has to be able to say no.
        mistaken = sum(
            adapters.is_answer_of(index + 1, max(answers[index], key=len))
            for index in answers
            if len(max(answers[index], key=len)) > 1
        )
    print(f"{len(answers)} adapters were asked. Wrong answers: {wrong}. Not told from another adapter: {mistaken}.")
    raise SystemExit(bool(wrong or mistaken))


if __name__ == "__main__":
    main()
