"""Complete rows through vLLM's completions route, be it in this process or behind a relay."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

import orjson

from nemoserve.errors import ArgumentError, EngineError
from nemoserve.protocol.calls import Frame
from nemoserve.protocol.sampling import Completion, Row

PATH = "/v1/completions"

Ask = Callable[[str, dict[str, Any], str | None], AsyncGenerator[Frame, None]]
"""Takes a route, a body that names no model, and an adapter's name."""


async def pieces(ask: Ask, row: Row, *, streamed: bool, with_ids: bool = False) -> AsyncGenerator[Completion, None]:
    """What is new, as it comes. Closing this aborts the request."""
    streamed &= row.sampling.beam_width == 1 and row.sampling.prompt_log_probs is None  # vLLM has these only whole.
    body = row.sampling.request_fields() | {"prompt": row.prompt, "stream": streamed, "return_token_ids": with_ids}
    status = 200
    async with aclosing(ask(PATH, body, row.adapter)) as frames:
        async for frame in frames:
            status = frame.head.status if frame.head else status
            documents = _events(frame.body) if streamed and status == 200 else [orjson.loads(frame.body)]
            piece = Completion()
            for document in documents:
                if choices := checked(document, status)["choices"]:
                    piece = piece.followed_by(_completion(choices[0]))  # Of beams, the best comes first.
            yield piece._replace(finished=frame.last)


async def progress(
    ask: Ask, rows: Sequence[Row], *, streamed: bool, with_ids: bool = False
) -> AsyncGenerator[list[Completion], None]:
    """All of each row so far, whenever one has grown, or unstreamed only at the end. If one fails, all are aborted."""
    answers = [Completion()] * len(rows)
    changed = asyncio.Event()

    async def follow(index: int) -> None:
        async with aclosing(pieces(ask, rows[index], streamed=streamed, with_ids=with_ids)) as stream:
            async for piece in stream:
                answers[index] = answers[index].followed_by(piece)
                changed.set()

    tasks = [asyncio.create_task(follow(index)) for index in range(len(rows))]
    for task in tasks:
        task.add_done_callback(lambda _: changed.set())
    try:
        finished = False
        while not finished:
            if rows:
                await changed.wait()
                changed.clear()
            for task in filter(asyncio.Task.done, tasks):
                task.result()
            finished = all(answer.finished for answer in answers)
            if streamed or finished:
                yield list(answers)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def checked(document: dict[str, Any], status: int) -> dict[str, Any]:
    """vLLM's answer, unless it is an error."""
    if error := document.get("error"):
        status = error["code"] if type(error.get("code")) is int else status
        raise (ArgumentError if 400 <= status < 500 else EngineError)(error["message"])
    return document


def _events(body: bytes) -> list[dict[str, Any]]:
    return [orjson.loads(event[6:]) for event in body.split(b"\n\n") if event.startswith(b"data: {")]


def _completion(choice: dict[str, Any]) -> Completion:
    scores = choice.get("logprobs") or {}
    prompt_scores = [
        {candidate["decoded_token"]: candidate["logprob"] for candidate in position.values()}
        for position in choice.get("prompt_logprobs") or ()
        if position
    ]
    return Completion(
        text=choice["text"],
        token_ids=tuple(choice.get("token_ids") or ()),
        prompt_ids=tuple(choice.get("prompt_token_ids") or ()),
        log_probs=tuple(scores.get("token_logprobs", ())),
        top_log_probs=tuple(scores.get("top_logprobs", ())),
        prompt_log_probs=tuple(prompt_scores),
    )
