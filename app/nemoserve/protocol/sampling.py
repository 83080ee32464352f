"""NeMo's, Triton's and TensorRT-LLM's sampling options, restated as a request for vLLM's completions route."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemoserve.errors import ArgumentError
from nemoserve.json_types import JsonObject

# Options that vLLM's API lacks. They travel as keys of a request's `vllm_xargs`, and `vllm_internals` acts on them.
FIT_CONTEXT = "fit_context"  # End the answer at the end of the context, where vLLM would refuse the request.
ADD_BOS = "add_bos"  # Put the beginning-of-sequence token before the prompt.
NO_REPEAT_NGRAM_SIZE = "no_repeat_ngram_size"  # Let no run of this many tokens occur twice.

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Positive = Annotated[int, Field(ge=1, lt=2**31)]

# The other names that callers use for the fields of `Sampling`.
_FIELD_BY_ALIAS = {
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
_FIELDS_FOR_BEAM_SEARCH = {"beam_width", "max_tokens", "seed"}


class Sampling(BaseModel):
    """How to complete one prompt. The defaults are those of NeMo's `forward`, which are greedy."""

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
    end_id: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # In place of the model's end token; -1 for none.
    add_bos: bool | None = None  # None leaves it to the tokenizer.
    log_probs: _Count | None = None  # How many of the likeliest tokens to report beside the chosen one.
    prompt_log_probs: _Count | None = None  # The same, for each token of the prompt.
    beam_width: _Positive = 1
    priority: _Int64 = 0

    @classmethod
    def from_options(cls, options: Mapping[str, object], **defaults: object) -> "Sampling":
        """Validate a caller's options, which may use any alias. An error repeats the name that the caller used.

        An option that is None counts as left out. `defaults`, named as the fields are, replace the class's own.
        """
        caller_names = _caller_names_by_field(options)
        values = {field: options[name] for field, name in caller_names.items()}
        try:
            sampling = cls.model_validate(defaults | values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = caller_names[str(problem["loc"][0])]
            cause = problem["msg"].replace("Input should", "must")
            raise ArgumentError(f"{name} {cause}, not {reprlib.repr(problem['input'])}.") from None

        if sampling.min_tokens > sampling.max_tokens:
            name = caller_names["min_tokens"]
            raise ArgumentError(f"{name} must not be above the most new tokens, {sampling.max_tokens}.")
        if sampling.beam_width > 1:
            ignored_fields = caller_names.keys() - _FIELDS_FOR_BEAM_SEARCH
            if ignored_fields:
                name = caller_names[min(ignored_fields)]
                raise ArgumentError(f"vLLM's beam search would ignore {name}. Leave it out, or beam_width.")
        return sampling

    def request_fields(self) -> JsonObject:
        """Return these options as fields of a request to `/v1/completions`.

        Every option is spelled out, or those of the model's `generation_config.json` would fill the gaps.
        """
        greedy = self.top_k == 1 or self.temperature == 0
        extra_options = {
            FIT_CONTEXT: 1,  # As in NeMo's exporter, and unlike OpenAI's API.
            ADD_BOS: 1 if self.add_bos else 0,
            NO_REPEAT_NGRAM_SIZE: self.no_repeat_ngram_size,
        }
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
            "vllm_xargs": {key: value for key, value in extra_options.items() if value},
        }
        if self.beam_width > 1:
            fields |= {"use_beam_search": True, "n": self.beam_width}
        return {key: value for key, value in fields.items() if value is not None}


def _caller_names_by_field(options: Mapping[str, object]) -> dict[str, str]:
    """Map each field that the caller set to the name that the caller used. Two names for one field must agree."""
    caller_names: dict[str, str] = {}
    for name, value in options.items():
        if value is None:
            continue
        field = _FIELD_BY_ALIAS.get(name, name)
        first_name = caller_names.setdefault(field, name)
        if first_name != name and options[first_name] != value:
            raise ArgumentError(f"{first_name} and {name} mean the same, but differ. Give one of them.")
    return caller_names


class Row(NamedTuple):
    """One prompt to complete, with its own options. In a Triton request it is one row of each input tensor."""

    prompt: str | list[int]  # Text, or token ids.
    sampling: Sampling
    adapter: str | None = None  # The name of a LoRA adapter, or None for the base model.


class Completion(NamedTuple):
    """The answer to one row, or in a stream the newest piece of it. What was not asked for is empty."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    prompt_ids: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()  # That of each generated token.
    top_log_probs: tuple[dict[str, float], ...] = ()  # For each generated token, the likeliest ones by their text.
    prompt_log_probs: tuple[dict[str, float], ...] = ()  # The same for the prompt, from its second token on.
    finished: bool = False

    def followed_by(self, piece: "Completion") -> "Completion":
        """Return this answer with its next piece appended."""
        return Completion(
            self.text + piece.text,
            self.token_ids + piece.token_ids,
            self.prompt_ids + piece.prompt_ids,
            self.log_probs + piece.log_probs,
            self.top_log_probs + piece.top_log_probs,
            self.prompt_log_probs + piece.prompt_log_probs,
            piece.finished,
        )
