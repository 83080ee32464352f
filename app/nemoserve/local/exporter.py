"""A stand-in for NeMo's `nemo.export.vllm_exporter.vLLMExporter`. It runs in the caller's process."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from numpy.typing import ArrayLike

from nemoserve.conversion.cache import Cache
from nemoserve.engine.devices import installed_device
from nemoserve.errors import ArgumentError, EngineError, NotOfferedError
from nemoserve.json_types import JsonObject
from nemoserve.local.loop_thread import LoopThread
from nemoserve.local.model import LocalModel, local_args
from nemoserve.protocol.completions import complete_rows
from nemoserve.protocol.sampling import Completion, Row, Sampling
from nemoserve.protocol.triton import arrays, schema
from nemoserve.protocol.triton.replies import output_tensors
from nemoserve.protocol.triton.rows import BASE_UID, adapter_for_uid, read_rows

if TYPE_CHECKING:
    from torch import Tensor

CACHE_FOLDER = "nemoserve"  # Inside `model_dir`. Nothing beside it is touched.
# The exporter's engine reports a prompt's scores as logits, so it has no log probabilities of a prompt to give.
_SERVICE_ONLY_TENSORS = ("n_prompt_log_probs", "prompt_log_probs")
# Where NeMo's releases keep `ITritonDeployable`.
_DEPLOYABLE_MODULES = ("nemo.deploy.triton_deployable", "nemo_deploy.triton_deployable")

Location = str | os.PathLike[str]
Words = Sequence[str] | Sequence[Sequence[str]]
TritonInputs = Mapping[str, ArrayLike]


class _Engine(NamedTuple):
    """The exported model, and the event loop on which it runs."""

    model: LocalModel
    loop: LoopThread


class _ExtraOutputs(NamedTuple):
    """Which of its `output_` flags `forward` was given."""

    log_probs: bool
    generation_logits: bool
    context_logits: bool


class _Logits(NamedTuple):
    context: "Tensor"  # [prompt tokens, vocabulary]
    generation: "Tensor"  # [1, new tokens, vocabulary]


class vLLMExporter:
    """Converts a checkpoint with `export`, and then answers prompts with `forward` or through PyTriton.

    The signatures are NeMo's. Where NeMo's result changes its shape with the arguments, the type is `Any`.
    """

    def __init__(self) -> None:
        self._running: _Engine | None = None
        # NeMo's DeployPyTriton takes only what derives from this class.
        for module in _DEPLOYABLE_MODULES:
            with suppress(ImportError):
                import_module(module).ITritonDeployable.register(type(self))

    def export(
        self,
        nemo_checkpoint: Location,
        model_dir: Location,
        model_type: str | None,
        device: str = "auto",
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        max_model_len: int | None = None,
        lora_checkpoints: Sequence[Location] | None = None,
        dtype: str = "auto",
        seed: int = 0,
        log_stats: bool = True,
        weight_storage: str = "auto",
        gpu_memory_utilization: float = 0.9,
        quantization: str | None = None,
        delete_existing_files: bool = True,
        **settings: object,
    ) -> None:
        """Converts the checkpoint and starts its engine. `settings` are further keys of a model's `args`."""
        if isinstance(lora_checkpoints, str | os.PathLike):
            raise ArgumentError("lora_checkpoints must be a list of paths. Put the one path in a list.")
        cache_dir = Path(model_dir, CACHE_FOLDER)
        engine_options: JsonObject = {"seed": seed, "disable_log_stats": not log_stats}
        resolved_device = installed_device() if device == "auto" else device
        if resolved_device == "cuda":  # On a CPU it would claim that share of the RAM.
            engine_options["gpu_memory_utilization"] = gpu_memory_utilization
        from_nemo_arguments = {
            "checkpoint": nemo_checkpoint,
            "cache_dir": cache_dir,
            "model_type": model_type,
            "device": device,
            "tensor_parallel_size": tensor_parallel_size,
            "pipeline_parallel_size": pipeline_parallel_size,
            "max_model_len": max_model_len,
            "adapters": dict(enumerate(lora_checkpoints or ())),
            "dtype": dtype,
            "weight_storage": weight_storage,
            "quantization": quantization,
            "engine": engine_options | cast(JsonObject, settings.pop("engine", {})),
        }
        args = local_args(settings | from_nemo_arguments)
        self.close()
        model = LocalModel(args)
        if delete_existing_files:
            Cache(cache_dir).prune()  # What is in use stays, and that includes this model.
        self._start(model)

    def _start(self, model: LocalModel) -> None:
        loop = LoopThread()
        self._running = _Engine(model, loop)
        try:
            loop.run(model.start())
            loop.run(model.server.score_prompts_as_logits())
        except BaseException:
            self.close()
            raise

    def forward(
        self,
        input_texts: Sequence[str],
        max_output_len: int = 64,
        top_k: int = 1,
        top_p: float = 0.0,
        temperature: float = 1.0,
        stop_words_list: Words | None = None,
        bad_words_list: Words | None = None,
        no_repeat_ngram_size: int | None = None,
        task_ids: Sequence[str] | None = None,
        lora_uids: Sequence[int | str | None] | None = None,
        prompt_embeddings_table: object = None,
        prompt_embeddings_checkpoint_path: str | None = None,
        streaming: bool = False,
        output_log_probs: bool = False,
        output_generation_logits: bool = False,
        output_context_logits: bool = False,
    ) -> Any:
        """Completes the prompts, and returns for each a list that holds its one text.

        With `streaming` it returns a generator of such results, each with all the text so far.

        With any `output_` flag the result is a tuple: the texts, then what was asked for in the order of the flags.
        Each is a list with one tensor a prompt, shaped [1, new tokens], [1, new tokens, vocabulary] and
        [prompt tokens, vocabulary].
        """
        _refuse_prompt_tuning(
            task_ids=task_ids,
            prompt_embeddings_table=prompt_embeddings_table,
            prompt_embeddings_checkpoint_path=prompt_embeddings_checkpoint_path,
        )
        if streaming and (output_generation_logits or output_context_logits):
            raise ArgumentError("Logits come only with whole answers. Turn streaming off.")
        if isinstance(input_texts, str) or not all(isinstance(text, str) for text in input_texts):
            raise ArgumentError("input_texts must be a list of strings.")
        engine = self._engine
        shared_options = {
            "max_output_len": max_output_len,
            "top_k": top_k,
            "top_p": top_p,
            "temperature": temperature,
            "no_repeat_ngram_size": no_repeat_ngram_size,
            "log_probs": 0 if output_log_probs else None,
        }
        prompt_count = len(input_texts)
        stop_words = _words_for_each_prompt("stop_words_list", stop_words_list, prompt_count)
        bad_words = _words_for_each_prompt("bad_words_list", bad_words_list, prompt_count)
        adapters = _adapter_for_each_prompt(lora_uids, list(engine.model.adapters), prompt_count)
        rows = []
        for index, text in enumerate(input_texts):
            own_options = {"stop_words_list": stop_words[index], "bad_words_list": bad_words[index]}
            rows.append(Row(str(text), Sampling.from_options(shared_options | own_options), adapters[index]))

        extras = _ExtraOutputs(output_log_probs, output_generation_logits, output_context_logits)
        updates = engine.loop.iterate(complete_rows(engine.model.ask, rows, streamed=streaming, with_ids=True))
        results = (_forward_result(engine, rows, answers, extras) for answers in updates)
        return results if streaming else list(results)[-1]

    @property
    def get_triton_input(self) -> tuple[arrays.TensorSpec, ...]:
        """The tensors that `triton_infer_fn` takes."""
        return tuple(spec for spec in arrays.specs(schema.INPUTS) if spec.name not in _SERVICE_ONLY_TENSORS)

    @property
    def get_triton_output(self) -> tuple[arrays.TensorSpec, ...]:
        """The tensors that `triton_infer_fn` returns."""
        return tuple(spec for spec in arrays.specs(schema.OUTPUTS) if spec.name not in _SERVICE_ONLY_TENSORS)

    def triton_infer_fn(self, requests: Sequence[TritonInputs] | None = None, /, **inputs: ArrayLike) -> Any:
        """Answers PyTriton's list of requests with a list of their outputs.

        Called with one request's arrays as keywords instead, it returns that request's outputs.
        """
        (replies,) = self._infer(requests, inputs, streamed=False)
        return replies

    def triton_infer_fn_streaming(
        self, requests: Sequence[TritonInputs] | None = None, /, **inputs: ArrayLike
    ) -> Iterator[Any]:
        """Yields what `triton_infer_fn` returns, each time with all the text so far."""
        yield from self._infer(requests, inputs, streamed=True)

    def _infer(self, batch: Sequence[TritonInputs] | None, inputs: TritonInputs, streamed: bool) -> Iterator[object]:
        model, loop = self._engine
        request_arrays = [inputs] if batch is None else batch
        requests = [arrays.read_arrays(named_arrays) for named_arrays in request_arrays]
        rows_by_request = [read_rows(request, list(model.adapters), ()) for request in requests]
        all_rows = [row for rows in rows_by_request for row in rows]
        if any(row.sampling.prompt_log_probs is not None for row in all_rows):
            raise ArgumentError("n_prompt_log_probs needs the service. Here, use forward's output_context_logits.")
        for all_answers in loop.iterate(complete_rows(model.ask, all_rows, streamed=streamed)):
            remaining_answers = iter(all_answers)
            replies = []
            for request, rows in zip(requests, rows_by_request, strict=True):
                answers = [next(remaining_answers) for _ in rows]
                replies.append(arrays.to_arrays(output_tensors(request, rows, answers)))
            yield replies[0] if batch is None else replies

    def close(self) -> None:
        """Ends the engine and frees its devices. `export` may be called again."""
        engine = self._running
        self._running = None
        if engine is not None:
            engine.loop.run(engine.model.close())
            engine.loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _engine(self) -> _Engine:
        if self._running is None:
            raise EngineError("No model is running. Call export first.")
        return self._running


def _refuse_prompt_tuning(**arguments: object) -> None:
    for name, value in arguments.items():
        is_empty_list = isinstance(value, list) and not value
        if value is not None and not is_empty_list:
            raise NotOfferedError(f"{name} is for prompt tuning, which is not supported. Use a LoRA adapter.")


def _as_list(value: object, single_types: tuple[type, ...]) -> list[object]:
    """Reads an argument for which NeMo takes a list, a single item or None."""
    if value is None:
        return []
    if isinstance(value, single_types):
        return [value]
    return list(cast(Sequence[object], value))


def _words_for_each_prompt(name: str, words: Words | None, prompt_count: int) -> list[object]:
    """Returns a list of words for each prompt. The caller may give one list for all prompts, or a list for each."""
    items = _as_list(words, single_types=(str,))
    is_flat_list = all(isinstance(item, str) for item in items)
    if is_flat_list:
        return [items] * prompt_count
    if len(items) == 1:
        return items * prompt_count
    if len(items) != prompt_count:
        raise ArgumentError(f"{name} has {len(items)} lists for {prompt_count} prompts. Give one, or one for each.")
    return items


def _adapter_for_each_prompt(
    lora_uids: Sequence[int | str | None] | None, known: list[str], prompt_count: int
) -> list[str | None]:
    """Returns each prompt's adapter, or None for the base. As in NeMo, a short list leaves the rest on the base."""
    uids = _as_list(lora_uids, single_types=(str, int))
    if len(uids) > prompt_count:
        raise ArgumentError(f"lora_uids has {len(uids)} ids for {prompt_count} prompts. Give one for each.")
    uids += [None] * (prompt_count - len(uids))
    return [adapter_for_uid(BASE_UID if uid is None else str(uid), known, ()) for uid in uids]


def _forward_result(engine: _Engine, rows: list[Row], answers: list[Completion], extras: _ExtraOutputs) -> object:
    """Arranges the answers in the shape that `forward` describes."""
    import torch

    texts = [[answer.text] for answer in answers]
    tensors = []
    if extras.log_probs:
        tensors.append([torch.tensor([answer.log_probs]) for answer in answers])
    if extras.generation_logits or extras.context_logits:
        all_logits = [_logits(engine, row, answer) for row, answer in zip(rows, answers, strict=True)]
        if extras.generation_logits:
            tensors.append([logits.generation for logits in all_logits])
        if extras.context_logits:
            tensors.append([logits.context for logits in all_logits])
    return (texts, *tensors) if tensors else texts


def _logits(engine: _Engine, row: Row, answer: Completion) -> _Logits:
    """Gets the logits from one more pass over the prompt and its answer."""
    logits = engine.loop.run(engine.model.logits([*answer.prompt_ids, *answer.token_ids], row.adapter))
    prompt_length = len(answer.prompt_ids)
    # The logits at the prompt's last token are also those from which the first new token was chosen.
    return _Logits(context=logits[:prompt_length], generation=logits[None, prompt_length - 1 :])
