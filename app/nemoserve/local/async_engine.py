"""`AsyncEngine`, which runs a model inside the caller's own asyncio program."""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from nemoserve.checkpoint.file_layouts import is_hugging_face
from nemoserve.config import ModelArgs
from nemoserve.errors import ArgumentError, ConfigError, EngineError, did_you_mean
from nemoserve.local import encoding
from nemoserve.local.encoding import PerPrompt, PoolingOptions
from nemoserve.local.model import LocalModel, local_args
from nemoserve.protocol.calls import EngineStats
from nemoserve.protocol.completions import complete_row
from nemoserve.protocol.sampling import Completion, Row, Sampling

Prompt = str | Sequence[int]

_GREEDY_TOP_K = 1
_UNLIMITED_TOP_K = 0


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate`. With none of `temperature`, `top_k` and `top_p`, the answer is greedy."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    min_length: int | None  # Of the new tokens.
    end_id: int | None  # In place of the model's own; -1 for none.
    adapter: str | None
    priority: int | None  # Lower goes first.
    beam_width: int | None
    stop: Sequence[str] | None
    repetition_penalty: float | None


class Response(NamedTuple):
    """What `get_response` returns."""

    token_ids: list[int]  # Those that are new since the last response.
    finished: bool


class _Request(NamedTuple):
    """A request from `add_request`: its task puts each piece of the answer, or an error, in the queue."""

    task: asyncio.Task[None]
    responses: asyncio.Queue[Completion | BaseException]


class AsyncEngine:
    """A model that generates, embeds or scores in this process. Calls that run at the same time are batched.

    Create it with `from_checkpoint` or `from_hf_dir`. Then use it in `async with`, or call `start` and `close`.
    """

    def __init__(self, args: ModelArgs) -> None:
        self._args = args
        self._running: LocalModel | None = None
        self._requests: dict[int, _Request] = {}
        self._request_ids = itertools.count(1)

    @classmethod
    def from_checkpoint(cls, checkpoint: str | os.PathLike[str], **settings: object) -> Self:
        """Creates an engine for a checkpoint, which `start` converts if it has to.

        `settings` are keys of a model's `args` in the serve config, such as `dtype`, `adapters` and `engine`.
        """
        return cls(local_args(settings | {"checkpoint": checkpoint}))

    @classmethod
    def from_hf_dir(cls, folder: str | os.PathLike[str], **settings: object) -> Self:
        """Creates an engine for a local folder in Hugging Face format. `settings` are as in `from_checkpoint`."""
        path = Path(folder).expanduser()
        file_names = os.listdir(path) if path.is_dir() else []
        if not is_hugging_face(file_names):
            raise ConfigError(f"{path} is not a folder with a config.json and weights. Use from_checkpoint for others.")
        return cls.from_checkpoint(path.absolute(), **settings)

    async def start(self) -> None:
        """Converts the checkpoint and starts vLLM, unless the engine is running already."""
        if self._running is None:
            model = await asyncio.to_thread(LocalModel, self._args)
            await model.start()
            self._running = model

    async def close(self) -> None:
        """Aborts the requests from `add_request`, ends the engine and frees its devices."""
        for request_id in list(self._requests):
            self.abort(request_id)
        model = self._running
        self._running = None
        if model is not None:
            await model.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def generate(
        self, prompt: Prompt, max_new_tokens: int = 64, streaming: bool = True, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[str, None]:
        """Yields the new text in pieces, or without `streaming` in one piece.

        Leaving the loop, or cancelling the task, aborts the request.
        """
        row = self._row(prompt, max_new_tokens, options)
        async with aclosing(complete_row(self._model.ask, row, streamed=streaming)) as stream:
            async for piece in stream:
                if piece.text or not streaming:
                    yield piece.text

    def add_request(
        self, prompt: Prompt, max_new_tokens: int = 64, streaming: bool = False, **options: Unpack[GenerateOptions]
    ) -> int:
        """Starts what `generate` would, and returns its id for `get_response` and `abort`."""
        model = self._model
        row = self._row(prompt, max_new_tokens, options)
        stream = complete_row(model.ask, row, streamed=streaming, with_ids=True)
        responses: asyncio.Queue[Completion | BaseException] = asyncio.Queue()
        request_id = next(self._request_ids)
        self._requests[request_id] = _Request(asyncio.create_task(_fill_queue(responses, stream)), responses)
        return request_id

    async def get_response(self, request_id: int) -> Response:
        """Waits for the request's next tokens. After a `finished` response, or an error, the id is no longer valid."""
        if request_id not in self._requests:
            raise ArgumentError(f"There is no request {request_id!r}: it has finished, or was aborted or never added.")
        piece = await self._requests[request_id].responses.get()
        if isinstance(piece, BaseException):
            self._requests.pop(request_id, None)
            raise piece
        if piece.finished:
            self._requests.pop(request_id, None)
        return Response(list(piece.token_ids), piece.finished)

    def abort(self, request_id: int) -> None:
        """Stops a request from `add_request`. A `get_response` that is waiting for it raises an EngineError."""
        if request := self._requests.pop(request_id, None):
            request.task.cancel()
            request.responses.put_nowait(EngineError(f"The request {request_id} was aborted."))

    # These two return `Any`: the shape follows from the arguments, and a union would make every caller narrow it.
    async def encode(
        self,
        prompts: object,
        params: PerPrompt[Mapping[str, object]] = None,
        adapter: PerPrompt[str] = None,
        priority: PerPrompt[int] = None,
    ) -> Any:
        """Returns the vector of one prompt, or for a list of prompts their vectors in order.

        A prompt is text, token ids or chat messages. `params` are fields of an embeddings request, such as
        `input_type` and `truncate_prompt_tokens`. Each option is given once, or as a list with one for each prompt.
        """
        return await encoding.encode(self._model, prompts, PoolingOptions(params, adapter, priority))

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        params: PerPrompt[Mapping[str, object]] = None,
        adapter: PerPrompt[str] = None,
        priority: PerPrompt[int] = None,
    ) -> Any:
        """Returns the score of one query with one document, or a list of scores in order.

        One query is scored with each document of a list. Two lists are scored pair by pair.
        """
        return await encoding.score(self._model, queries, documents, PoolingOptions(params, adapter, priority))

    def stats(self) -> EngineStats:
        """Returns the numbers of running and waiting requests and the KV cache's usage, as of the last step."""
        return self._model.server.stats

    @property
    def _model(self) -> LocalModel:
        if self._running is None:
            raise EngineError("The engine is not running. Use it inside `async with`, or await its `start` first.")
        return self._running

    def _row(self, prompt: Prompt, max_new_tokens: int, options: GenerateOptions) -> Row:
        """Checks the arguments of `generate`, and restates them as a prompt to complete."""
        known_options = GenerateOptions.__annotations__.keys()
        if unknown := sorted(options.keys() - known_options):
            raise ArgumentError(f"There is no option {unknown[0]}.{did_you_mean(unknown[0], known_options)}")
        adapter = options.get("adapter")
        self._model.adapter(adapter)  # It raises for an unknown name.
        if not isinstance(prompt, str) and not all(hasattr(token, "__index__") for token in prompt):
            raise ArgumentError(
                "A prompt is one text or one list of token ids. For several, make several calls at once."
            )
        sampling = _sampling(max_new_tokens, options)
        text_or_ids = prompt if isinstance(prompt, str) else [int(token) for token in prompt]
        return Row(text_or_ids, sampling, adapter)


def _sampling(max_new_tokens: int, options: GenerateOptions) -> Sampling:
    sampling_options = {name: value for name, value in options.items() if name != "adapter"}
    sampling_options["max_new_tokens"] = max_new_tokens
    is_greedy = all(sampling_options.get(name) is None for name in ("temperature", "top_k", "top_p"))
    return Sampling.from_options(sampling_options, top_k=_GREEDY_TOP_K if is_greedy else _UNLIMITED_TOP_K)


async def _fill_queue(
    responses: asyncio.Queue[Completion | BaseException], stream: AsyncGenerator[Completion, None]
) -> None:
    try:
        async with aclosing(stream):
            async for piece in stream:
                if piece.token_ids or piece.finished:
                    responses.put_nowait(piece)
    except Exception as error:
        responses.put_nowait(error)
