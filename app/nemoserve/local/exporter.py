"""A stand-in for NeMo's `nemo.export.vllm_exporter.vLLMExporter`. It runs in the caller's process."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from nemoserve.conversion.cache import Cache
from nemoserve.engine.devices import installed_device
from nemoserve.errors import ArgumentError, EngineError, NotOfferedError
from nemoserve.local.loop_thread import LoopThread
from nemoserve.local.model import LocalModel, local_args
from nemoserve.protocol.completions import progress
from nemoserve.protocol.sampling import Completion, Row, Sampling
from nemoserve.protocol.triton import arrays, schema
from nemoserve.protocol.triton.replies import output_tensors
from nemoserve.protocol.triton.rows import BASE_UID, adapter_of, read_rows

CACHE_FOLDER = "nemoserve"  # Inside `model_dir`. Nothing beside it is touched.
# Their engine reports a prompt's scores as logits, so it has none of these to give.
_NOT_IN_PROCESS = ("n_prompt_log_probs", "prompt_log_probs")

Location = str | os.PathLike[str]
Words = Sequence[str] | Sequence[Sequence[str]]


class vLLMExporter:
    def __init__(self) -> None:
        self._running: tuple[LocalModel, LoopThread] | None = None
        # NeMo's DeployPyTriton takes only what derives from this class, wherever its release keeps it.
        for module in ("nemo.deploy.triton_deployable", "nemo_deploy.triton_deployable"):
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
        **settings: Any,
    ) -> None:
        """Convert the checkpoint and start its engine. `settings` are further keys of a model's `args`."""
        if isinstance(lora_checkpoints, str | os.PathLike):
            raise ArgumentError("lora_checkpoints must be a list of paths. Put the one path in a list.")
        root = Path(model_dir, CACHE_FOLDER)
        engine: dict[str, Any] = {"seed": seed, "disable_log_stats": not log_stats}
        if (installed_device() if device == "auto" else device) == "cuda":  # On CPU it would claim that much RAM.
            engine["gpu_memory_utilization"] = gpu_memory_utilization
        given = {
            "checkpoint": nemo_checkpoint,
            "cache_dir": root,
            "model_type": model_type,
            "device": device,
            "tensor_parallel_size": tensor_parallel_size,
            "pipeline_parallel_size": pipeline_parallel_size,
            "max_model_len": max_model_len,
            "adapters": dict(enumerate(lora_checkpoints or ())),
            "dtype": dtype,
            "weight_storage": weight_storage,
            "quantization": quantization,
            "engine": engine | settings.pop("engine", {}),
        }
        args = local_args(settings | given)
        self.close()
        model = LocalModel(args)
        if delete_existing_files:
            Cache(root).prune()  # What is in use stays, and that now includes this model.
        loop = LoopThread()
        self._running = model, loop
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
        prompt_embeddings_table: Any = None,
        prompt_embeddings_checkpoint_path: str | None = None,
        streaming: bool = False,
        output_log_probs: bool = False,
        output_generation_logits: bool = False,
        output_context_logits: bool = False,
    ) -> Any:
        """One single-item list of text for each prompt, or with `streaming` a generator of such, each with all so far.

        With any `output_` flag the result is a tuple: the texts, then what was asked for in the order of the flags.
        Each is a list with one tensor a prompt, shaped [1, new tokens], [1, new tokens, vocabulary] and
        [prompt tokens, vocabulary].
        """
        prompt_tuning = {
            "task_ids": task_ids,
            "prompt_embeddings_table": prompt_embeddings_table,
            "prompt_embeddings_checkpoint_path": prompt_embeddings_checkpoint_path,
        }
        for name, value in prompt_tuning.items():
            if value is not None and not (isinstance(value, list) and not value):
                raise NotOfferedError(f"{name} is for prompt tuning, which is not supported. Use a LoRA adapter.")
        if streaming and (output_generation_logits or output_context_logits):
            raise ArgumentError("Logits come only with whole answers. Turn streaming off.")
        if isinstance(input_texts, str) or not all(isinstance(text, str) for text in input_texts):
            raise ArgumentError("input_texts must be a list of strings.")
        model, loop = self._engine
        given = {
            "max_output_len": max_output_len,
            "top_k": top_k,
            "top_p": top_p,
            "temperature": temperature,
            "no_repeat_ngram_size": no_repeat_ngram_size,
            "log_probs": 0 if output_log_probs else None,
        }
        count = len(input_texts)
        rows = [
            Row(str(text), Sampling.of(given | {"stop_words_list": stops, "bad_words_list": bad}), adapter)
            for text, stops, bad, adapter in zip(
                input_texts,
                _for_each("stop_words_list", stop_words_list, count),
                _for_each("bad_words_list", bad_words_list, count),
                _adapters(lora_uids, list(model.adapters), count),
                strict=True,
            )
        ]

        def result(answers: list[Completion]) -> Any:
            import torch

            asked: list[Any] = [[torch.tensor([each.log_probs]) for each in answers]] if output_log_probs else []
            if output_generation_logits or output_context_logits:
                logits = [loop.run(_logits(model, *each)) for each in zip(rows, answers, strict=True)]
                asked += [[generated for _, generated in logits]] * output_generation_logits
                asked += [[context for context, _ in logits]] * output_context_logits
            texts = [[answer.text] for answer in answers]
            return (texts, *asked) if asked else texts

        results = (result(each) for each in loop.iterate(progress(model.ask, rows, streamed=streaming, with_ids=True)))
        return results if streaming else list(results)[-1]

    @property
    def get_triton_input(self) -> tuple[arrays.TensorSpec, ...]:
        return tuple(each for each in arrays.specs(schema.INPUTS) if each.name not in _NOT_IN_PROCESS)

    @property
    def get_triton_output(self) -> tuple[arrays.TensorSpec, ...]:
        return tuple(each for each in arrays.specs(schema.OUTPUTS) if each.name not in _NOT_IN_PROCESS)

    def triton_infer_fn(self, requests: Sequence[Mapping[str, Any]] | None = None, /, **inputs: Any) -> Any:
        """Given PyTriton's list of requests, a list of their outputs. Given one request's arrays by name, its own."""
        (replies,) = self._infer(requests, inputs, streamed=False)
        return replies

    def triton_infer_fn_streaming(
        self, requests: Sequence[Mapping[str, Any]] | None = None, /, **inputs: Any
    ) -> Iterator[Any]:
        yield from self._infer(requests, inputs, streamed=True)

    def _infer(
        self, batch: Sequence[Mapping[str, Any]] | None, inputs: Mapping[str, Any], streamed: bool
    ) -> Iterator[Any]:
        model, loop = self._engine
        requests = [arrays.read_arrays(each) for each in ([inputs] if batch is None else batch)]
        groups = [read_rows(request, list(model.adapters), ()) for request in requests]
        rows = [row for group in groups for row in group]
        if any(row.sampling.prompt_log_probs is not None for row in rows):
            raise ArgumentError("n_prompt_log_probs needs the service. Here, use forward's output_context_logits.")
        for answers in loop.iterate(progress(model.ask, rows, streamed=streamed)):
            remaining = iter(answers)
            replies = [
                arrays.to_arrays(output_tensors(request, group, [next(remaining) for _ in group]))
                for request, group in zip(requests, groups, strict=True)
            ]
            yield replies[0] if batch is None else replies

    def close(self) -> None:
        """End the engine and free its devices. `export` may be called again."""
        running, self._running = self._running, None
        if running is not None:
            model, loop = running
            loop.run(model.close())
            loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _engine(self) -> tuple[LocalModel, LoopThread]:
        if self._running is None:
            raise EngineError("No model is running. Call export first.")
        return self._running


def _for_each(name: str, words: Words | None, count: int) -> list[Any]:
    """From one list for all prompts, or a list for each."""
    lists = [] if words is None else [words] if isinstance(words, str) else list(words)
    if all(isinstance(each, str) for each in lists):
        return [lists] * count
    if len(lists) not in (1, count):
        raise ArgumentError(f"{name} has {len(lists)} lists for {count} prompts. Give one, or one for each.")
    return lists * (count // len(lists))


def _adapters(uids: Sequence[int | str | None] | None, known: list[str], count: int) -> list[str | None]:
    """As in NeMo, a short list leaves the other prompts on the base."""
    given: list[Any] = [] if uids is None else [uids] if isinstance(uids, str | int) else list(uids)
    if len(given) > count:
        raise ArgumentError(f"lora_uids has {len(given)} ids for {count} prompts. Give one for each.")
    given += [None] * (count - len(given))
    return [adapter_of(BASE_UID if uid is None else str(uid), known, ()) for uid in given]


async def _logits(model: LocalModel, row: Row, answer: Completion) -> tuple[Any, Any]:
    """Of the context and of the generation, from one more pass over both."""
    logits = await model.logits([*answer.prompt_ids, *answer.token_ids], row.adapter)
    return logits[: len(answer.prompt_ids)], logits[None, len(answer.prompt_ids) - 1 :]
