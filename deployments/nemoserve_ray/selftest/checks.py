"""What is asked of the running service. Each check returns what it saw, or raises."""

from collections.abc import Callable

from nemoserve.json_types import JsonObject
from nemoserve_ray.selftest.client import COMPLETIONS, events_of, text_of
from nemoserve_ray.selftest.engine import HELD_AFTER_TOKENS, HELD_REQUEST_ID
from nemoserve_ray.selftest.judge import TOLERANCE, judge_scores, judge_tokens
from nemoserve_ray.selftest.nodes import kill
from nemoserve_ray.selftest.reference import ReferenceModel
from nemoserve_ray.selftest.service import Service
from nemoserve_ray.selftest.specimen import ADAPTER, ANSWER_TOKENS, CONTEXT_LENGTH, Specimen
from nemoserve_ray.selftest.steps import ANSWER_LIMIT_S, START_LIMIT_S, CheckFailedError, attempts

SEQUENCES_AT_ONCE = 4

_CANDIDATES = 5
_RESUMED_TOKENS = 64
_ABORT_LIMIT_S = 15
_FIRST_TRANSFER_LIMIT_S = 60
# Four at a time, these take the engine 128,000 steps. No device ends them by itself within the limit.
_ENDLESS = {"n": 128, "temperature": 1, "max_tokens": CONTEXT_LENGTH - 96, "ignore_eos": True}


class Checks:
    def __init__(self, service: Service, specimen: Specimen) -> None:
        self._service = service
        self._specimen = specimen

    def tokens(self) -> str:
        return self._scored_answers(self._service.name, self._specimen.base)

    def adapter(self) -> str:
        return self._scored_answers(f"{self._service.name}:{ADAPTER}", self._specimen.adapted)

    def prefill(self) -> str:
        """An answer is right even if no block moves, since the decoder then computes the prompt."""
        for _ in attempts(_FIRST_TRANSFER_LIMIT_S):
            before = self._service.status()["prefill"]
            scores = self.tokens()
            after = self._service.status()["prefill"]
            if after["not_prefilled"] == before["not_prefilled"] and after["prefilled"] > before["prefilled"]:
                return f"the blocks of {after['prefilled_tokens'] - before['prefilled_tokens']} tokens moved; {scores}"
        raise CheckFailedError(f"The decoder had to compute prompts itself. See its log. The counts are {after}.")

    def streaming(self) -> str:
        prompt = self._specimen.prompts[0]
        with self._service.client.open(COMPLETIONS, self._stream_of(prompt, ANSWER_TOKENS)) as response:
            events = list(events_of(response))
        self._judge_stream(prompt, events, ANSWER_TOKENS)
        return f"{ANSWER_TOKENS} tokens in {len(events)} events"

    def triton(self) -> str:
        prompts = self._specimen.prompts
        inputs = [
            {"name": "prompts", "datatype": "BYTES", "shape": [len(prompts), 1], "data": prompts},
            {"name": "max_output_len", "datatype": "INT64", "shape": [1, 1], "data": [ANSWER_TOKENS]},
        ]
        body = {"inputs": inputs, "outputs": [{"name": "outputs"}]}
        (output,) = self._service.client.ask(f"/v2/models/{self._service.name}/infer", body)["outputs"]
        for prompt, answer in zip(prompts, output["data"], strict=True):
            judge_tokens(self._specimen.base, prompt, answer, ANSWER_TOKENS)
        return f"{len(prompts)} prompts in one `infer` call"

    def resumption(self) -> str:
        prompt = self._specimen.prompts[1]
        replica = self._service.running_replica()
        body = self._stream_of(prompt, _RESUMED_TOKENS)
        with self._service.client.open(COMPLETIONS, body, HELD_REQUEST_ID, START_LIMIT_S + ANSWER_LIMIT_S) as response:
            stream = events_of(response)
            events = []
            for event in stream:
                events.append(event)
                sent = len(text_of(events).split())
                if sent >= HELD_AFTER_TOKENS:
                    break
            kill(replica["node_id"], replica["pid"])
            events.extend(stream)
        if not self._service.status()["resumed"]:
            raise CheckFailedError("The stream ended, but the ingress did not move it to another replica.")
        self._judge_stream(prompt, events, _RESUMED_TOKENS)
        return f"its replica was killed after token {sent}, and the next one went on to {_RESUMED_TOKENS}"

    def abort(self) -> str:
        self._service.running_replica()
        body = {"model": self._service.name, "prompt": self._specimen.prompts[0], "stream": True} | _ENDLESS
        with self._service.client.open(COMPLETIONS, body) as response:
            next(events_of(response))
            self._wait_for_engine(lambda count: count > 0, ANSWER_LIMIT_S, "after the stream began")
        self._wait_for_engine(lambda count: count == 0, _ABORT_LIMIT_S, "after the client left")
        return f"the client left, and the engine dropped its {_ENDLESS['n']} sequences"

    def _scored_answers(self, model: str, reference: ReferenceModel) -> str:
        prompts = self._specimen.prompts
        body = {"model": model, "prompt": prompts, "temperature": 0, "max_tokens": ANSWER_TOKENS}
        choices = self._service.client.ask(COMPLETIONS, body | {"logprobs": _CANDIDATES})["choices"]
        errors = []
        for prompt, choice in zip(prompts, choices, strict=True):
            judge_tokens(reference, prompt, choice["text"], ANSWER_TOKENS)
            errors.append(judge_scores(reference, prompt, choice["text"], choice["logprobs"]["top_logprobs"]))
        count = len(prompts) * ANSWER_TOKENS
        return f"{count} tokens, log probabilities off by at most {max(errors):.3f} (allowed: {TOLERANCE})"

    def _stream_of(self, prompt: str, length: int) -> JsonObject:
        body = {"model": self._service.name, "prompt": prompt, "temperature": 0, "max_tokens": length}
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def _judge_stream(self, prompt: str, events: list[JsonObject], length: int) -> None:
        judge_tokens(self._specimen.base, prompt, text_of(events), length)
        choices = [choice for event in events for choice in event["choices"]]
        reasons = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
        if reasons != ["length"]:
            raise CheckFailedError(f"The stream's finish reasons are {reasons}, not ['length'].")
        counted = events[-1]["usage"]["completion_tokens"]
        if counted != length:
            raise CheckFailedError(f"The stream's usage counts {counted} tokens, not {length}.")

    def _wait_for_engine(self, is_right: Callable[[int], bool], limit_s: float, since: str) -> None:
        for _ in attempts(limit_s):
            count = self._service.requests_in_engine()
            if is_right(count):
                return
        raise CheckFailedError(f"The engine holds {count} sequences {limit_s} s {since}.")
