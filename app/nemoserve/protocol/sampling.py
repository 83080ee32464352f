"""NeMo's, Triton's and TensorRT-LLM's sampling options, restated as a request for vLLM's completions route."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemoserve.errors import ArgumentError

# Keys of a request's `vllm_xargs` that `vllm_internals` acts on.
FIT_CONTEXT, ADD_BOS, NO_REPEAT_NGRAM_SIZE = "fit_context", "add_bos", "no_repeat_ngram_size"

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Positive = Annotated[int, Field(ge=1, lt=2**31)]
_SPELLINGS = {
    "max_output_len": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_output_len": "min_tokens",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "stop_words_list": "stop",
    "bad_words_list": "bad_words",
    "add_BOS": "add_bos",
    "n_log_probs": "log_probs",
    "n_prompt_log_probs": "prompt_log_probs",
}


class Sampling(BaseModel):
    """The defaults are those of NeMo's `forward`, which are greedy."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_tokens: _Positive = 64
    min_tokens: _Count = 0
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 1  # Below 1, no limit.
    top_p: Annotated[float, Field(le=1)] = 0.0  # 0 or less, no limit.
    seed: _Int64 | None = None
    stop: tuple[str, ...] = ()
    bad_words: tuple[str, ...] = ()
    no_repeat_ngram_size: _Count = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    end_id: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # In place of the model's own; -1 for none.
    add_bos: bool | None = None
    log_probs: _Count | None = None  # How many of the likeliest tokens to report beside the chosen one.
    prompt_log_probs: _Count | None = None
    beam_width: _Positive = 1
    priority: _Int64 = 0

    @classmethod
    def of(cls, given: Mapping[str, Any], **defaults: Any) -> "Sampling":
        """`given` is under the caller's own names, which errors repeat. None stands for the default."""
        names: dict[str, str] = {}
        for name, value in given.items():
            first = name if value is None else names.setdefault(_SPELLINGS.get(name, name), name)
            if first != name and given[first] != value:
                raise ArgumentError(f"{first} and {name} mean the same, but differ. Give one of them.")
        try:
            sampling = cls(**defaults | {field: given[name] for field, name in names.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].replace("Input should", "must")
            raise ArgumentError(
                f"{names[str(problem['loc'][0])]} {cause}, not {reprlib.repr(problem['input'])}."
            ) from None
        if sampling.min_tokens > sampling.max_tokens:
            raise ArgumentError(f"{names['min_tokens']} must not be above the most new tokens, {sampling.max_tokens}.")
        if sampling.beam_width > 1 and (lost := sorted(names.keys() - {"beam_width", "max_tokens", "seed"})):
            raise ArgumentError(f"vLLM's beam search would ignore {names[lost[0]]}. Leave it out, or beam_width.")
        return sampling

    def request_fields(self) -> dict[str, Any]:
        """Every option is spelled out, or those of the model's `generation_config.json` would fill the gaps."""
        greedy = self.top_k == 1 or self.temperature == 0
        # Like NeMo's exporter, and unlike OpenAI's API, an answer that meets the end of the context just ends there.
        extras = {FIT_CONTEXT: 1, ADD_BOS: int(bool(self.add_bos)), NO_REPEAT_NGRAM_SIZE: self.no_repeat_ngram_size}
        fields = {
            "max_tokens": self.max_tokens,
            "min_tokens": self.min_tokens,
            "temperature": 0 if greedy else self.temperature,
            "top_k": max(0, self.top_k),
            "top_p": self.top_p if self.top_p > 0 else 1,
            "min_p": 0,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "seed": self.seed,
            "stop": [word for word in self.stop if word],
            "bad_words": [word for word in self.bad_words if word],
            "ignore_eos": self.end_id is not None,
            "stop_token_ids": [] if self.end_id in (None, -1) else [self.end_id],
            "add_special_tokens": None if self.add_bos is None else False,
            "logprobs": self.log_probs,
            "prompt_logprobs": self.prompt_log_probs,
            "priority": self.priority,
            "vllm_xargs": {key: value for key, value in extras.items() if value},
        }
        if self.beam_width > 1:
            fields |= {"use_beam_search": True, "n": self.beam_width}
        return {key: value for key, value in fields.items() if value is not None}


class Row(NamedTuple):
    """One prompt to complete."""

    prompt: str | list[int]
    sampling: Sampling
    adapter: str | None = None


class Completion(NamedTuple):
    """A row's answer, or a piece of it."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    prompt_ids: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    top_log_probs: tuple[dict[str, float], ...] = ()
    prompt_log_probs: tuple[dict[str, float], ...] = ()  # From the second token on.
    finished: bool = False

    def followed_by(self, piece: "Completion") -> "Completion":
        joined: list[Any] = [mine + more for mine, more in zip(self[:-1], piece[:-1], strict=True)]  # type: ignore[operator]
        return Completion._make([*joined, piece.finished])
