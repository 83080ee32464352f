"""A client of vLLM's `/v1/completions` route, for Triton's protocol and the Python API.

The caller supplies the function that sends a request, so the engine may be in this process or on a replica.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

import orjson

from nemoserve.errors import ArgumentError, EngineError
from nemoserve.json_types import JsonObject
from nemoserve.protocol.calls import Frame
from nemoserve.protocol.sampling import Completion, Row

_COMPLETIONS_PATH = "/v1/completions"
_HTTP_OK = 200
_HTTP_CLIENT_ERRORS = range(400, 500)

# It takes a route, a body that names no model, and an adapter's name or None. It yields the frames of the response.
SendRequest = Callable[[str, JsonObject, str | None], AsyncGenerator[Frame, None]]


async def complete_row(
    send: SendRequest, row: Row, *, streamed: bool, with_ids: bool = False
) -> AsyncGenerator[Completion, None]:
    """Complete one row, and yield each new piece of its answer as it comes. Closing the generator aborts the request.

    With `with_ids`, the pieces carry token ids as well as text.
    """
    # vLLM gives the result of a beam search, and the log probabilities of a prompt, only in a whole answer.
    can_stream = row.sampling.beam_width == 1 and row.sampling.prompt_log_probs is None
    streamed &= can_stream
    body = row.sampling.request_fields() | {"prompt": row.prompt, "stream": streamed, "return_token_ids": with_ids}
    status = _HTTP_OK
    async with aclosing(send(_COMPLETIONS_PATH, body, row.adapter)) as frames:
        async for frame in frames:
            if frame.head:
                status = frame.head.status
            is_event_stream = streamed and status == _HTTP_OK
            documents = _parse_events(frame.body) if is_event_stream else [orjson.loads(frame.body)]
            piece = Completion()
            for document in documents:
                choices = require_success(document, status)["choices"]
                if choices:
                    piece = piece.followed_by(_parse_choice(choices[0]))  # Of several beams, the best comes first.
            yield piece._replace(finished=frame.last)


async def complete_rows(
    send: SendRequest, rows: Sequence[Row], *, streamed: bool, with_ids: bool = False
) -> AsyncGenerator[list[Completion], None]:
    """Complete all the rows at once, and yield each row's whole answer so far. If one row fails, all are aborted.

    If `streamed`, it yields whenever an answer has grown. Otherwise it yields once, at the end.
    """
    answers = [Completion()] * len(rows)
    changed = asyncio.Event()

    async def collect_answer(index: int) -> None:
        async with aclosing(complete_row(send, rows[index], streamed=streamed, with_ids=with_ids)) as stream:
            async for piece in stream:
                answers[index] = answers[index].followed_by(piece)
                changed.set()

    tasks = [asyncio.create_task(collect_answer(index)) for index in range(len(rows))]
    for task in tasks:
        task.add_done_callback(lambda _: changed.set())  # A failure must wake the loop below too.
    try:
        finished = False
        while not finished:
            if rows:  # With no rows, nothing would ever set the event.
                await changed.wait()
                changed.clear()
            for task in tasks:
                if task.done():
                    task.result()  # This raises the row's error, if it failed.
            finished = all(answer.finished for answer in answers)
            if streamed or finished:
                yield list(answers)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def require_success(document: JsonObject, status: int) -> JsonObject:
    """Return vLLM's answer, or if that is an error, raise it as ArgumentError or EngineError."""
    error = document.get("error")
    if not error:
        return document
    if type(error.get("code")) is int:  # In a stream the HTTP status is 200 even so, and the code is the real one.
        status = error["code"]
    if status in _HTTP_CLIENT_ERRORS:
        raise ArgumentError(error["message"])
    raise EngineError(error["message"])


def _parse_events(body: bytes) -> list[JsonObject]:
    """Return the JSON of each server-sent event. The last event, `data: [DONE]`, has none."""
    events = body.split(b"\n\n")
    return [orjson.loads(event.removeprefix(b"data: ")) for event in events if event.startswith(b"data: {")]


def _parse_choice(choice: JsonObject) -> Completion:
    log_probs = choice.get("logprobs") or {}
    prompt_log_probs = [
        {candidate["decoded_token"]: candidate["logprob"] for candidate in candidates.values()}
        for candidates in choice.get("prompt_logprobs") or ()
        if candidates  # The prompt's first token has none.
    ]
    return Completion(
        text=choice["text"],
        token_ids=tuple(choice.get("token_ids") or ()),
        prompt_ids=tuple(choice.get("prompt_token_ids") or ()),
        log_probs=tuple(log_probs.get("token_logprobs", ())),
        top_log_probs=tuple(log_probs.get("top_logprobs", ())),
        prompt_log_probs=tuple(prompt_log_probs),
    )
