"""A model inside one's own asyncio program."""

import asyncio
import itertools
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, TypedDict, TypeVar, Unpack

from nemoserve.checkpoint.source import is_hugging_face
from nemoserve.config import ModelArgs
from nemoserve.errors import ArgumentError, ConfigError, EngineError, did_you_mean
from nemoserve.local import encoding
from nemoserve.local.model import LocalModel, local_args
from nemoserve.protocol.calls import EngineStats
from nemoserve.protocol.completions import pieces
from nemoserve.protocol.sampling import Completion, Row, Sampling

T = TypeVar("T")
Each: TypeAlias = T | Sequence[T | None] | None  # Given once, or for each prompt.
Prompt = str | Sequence[int]


class GenerateOptions(TypedDict, total=False):
    """With none of `temperature`, `top_k` and `top_p`, the answer is greedy."""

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
    token_ids: list[int]  # Those that are new since the last response.
    finished: bool


class _Request(NamedTuple):
    task: asyncio.Task[None]
    responses: asyncio.Queue[Completion | BaseException]


class AsyncEngine:
    """Use it in `async with`, or call `start` and `close`. Calls that run at the same time are batched."""

    def __init__(self, args: ModelArgs) -> None:
        self._args = args
        self._running: LocalModel | None = None
        self._requests: dict[int, _Request] = {}
        self._request_ids = itertools.count(1)

    @classmethod
    def from_checkpoint(cls, checkpoint: str | os.PathLike[str], **settings: Any) -> Self:
        """`settings` are keys of a model's `args` in the serve config, such as `dtype`, `adapters` and `engine`."""
        return cls(local_args(settings | {"checkpoint": checkpoint}))

    @classmethod
    def from_hf_dir(cls, folder: str | os.PathLike[str], **settings: Any) -> Self:
        path = Path(folder).expanduser()
        if not is_hugging_face(os.listdir(path) if path.is_dir() else ()):
            raise ConfigError(f"{path} is not a folder with a config.json and weights. Use from_checkpoint for others.")
        return cls.from_checkpoint(path.absolute(), **settings)

    async def start(self) -> None:
        if self._running is None:
            model = await asyncio.to_thread(LocalModel, self._args)
            await model.start()
            self._running = model

    async def close(self) -> None:
        for request_id in list(self._requests):
            self.abort(request_id)
        model, self._running = self._running, None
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
        """The new text in pieces, or without `streaming` in one. Leaving the loop or cancelling aborts the request."""
        row = self._row(prompt, max_new_tokens, options)
        async with aclosing(pieces(self._model.ask, row, streamed=streaming)) as stream:
            async for piece in stream:
                if piece.text or not streaming:
                    yield piece.text

    def add_request(
        self, prompt: Prompt, max_new_tokens: int = 64, streaming: bool = False, **options: Unpack[GenerateOptions]
    ) -> int:
        """Start what `generate` would, and return its id for `get_response` and `abort`."""
        stream = pieces(self._model.ask, self._row(prompt, max_new_tokens, options), streamed=streaming, with_ids=True)
        responses: asyncio.Queue[Completion | BaseException] = asyncio.Queue()

        async def follow() -> None:
            try:
                async with aclosing(stream):
                    async for piece in stream:
                        if piece.token_ids or piece.finished:
                            responses.put_nowait(piece)
            except Exception as error:
                responses.put_nowait(error)

        request_id = next(self._request_ids)
        self._requests[request_id] = _Request(asyncio.create_task(follow()), responses)
        return request_id

    async def get_response(self, request_id: int) -> Response:
        """Waits for the request's next tokens. After the response that is `finished`, or an error, its id is spent."""
        if request_id not in self._requests:
            raise ArgumentError(f"There is no request {request_id!r}: it has finished, or was aborted or never added.")
        piece = await self._requests[request_id].responses.get()
        if isinstance(piece, BaseException) or piece.finished:
            self._requests.pop(request_id, None)
        if isinstance(piece, BaseException):
            raise piece
        return Response(list(piece.token_ids), piece.finished)

    def abort(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            request.task.cancel()
            request.responses.put_nowait(EngineError(f"The request {request_id} was aborted."))

    async def encode(
        self,
        prompts: Any,
        params: Each[Mapping[str, Any]] = None,
        adapter: Each[str] = None,
        priority: Each[int] = None,
    ) -> Any:
        """The vector of one prompt, or a list of them in order. A prompt is text, token ids or chat messages.

        `params` are fields of an embeddings request, such as `input_type` and `truncate_prompt_tokens`.
        """
        return await encoding.encode(self._model, prompts, params, adapter, priority)

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        params: Each[Mapping[str, Any]] = None,
        adapter: Each[str] = None,
        priority: Each[int] = None,
    ) -> Any:
        """The score of one pair, or a list of them in order: of one query with each document, or pair by pair."""
        return await encoding.score(self._model, queries, documents, params, adapter, priority)

    def stats(self) -> EngineStats:
        """As of the engine's last step."""
        return self._model.server.stats

    @property
    def _model(self) -> LocalModel:
        if self._running is None:
            raise EngineError("The engine is not running. Use it inside `async with`, or await its `start` first.")
        return self._running

    def _row(self, prompt: Prompt, max_new_tokens: int, options: GenerateOptions) -> Row:
        given: dict[str, Any] = {**options, "max_new_tokens": max_new_tokens}
        if unknown := sorted(options.keys() - GenerateOptions.__annotations__.keys()):
            raise ArgumentError(
                f"There is no option {unknown[0]}.{did_you_mean(unknown[0], GenerateOptions.__annotations__)}"
            )
        self._model.adapter(adapter := given.pop("adapter", None))
        if not isinstance(prompt, str) and not all(hasattr(token, "__index__") for token in prompt):
            raise ArgumentError(
                "A prompt is one text or one list of token ids. For several, make several calls at once."
            )
        sampled = any(given.get(name) is not None for name in ("temperature", "top_k", "top_p"))
        sampling = Sampling.of(given, top_k=0 if sampled else 1)
        return Row(prompt if isinstance(prompt, str) else [int(token) for token in prompt], sampling, adapter)
