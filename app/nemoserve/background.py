"""Background tasks that are logged and started again when they fail. A plain asyncio task would end in silence."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine

RESTART_DELAY_S = 1.0

_unawaited_tasks: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


def run_to_its_end(work: Coroutine[object, object, None]) -> asyncio.Task[None]:
    """Start a task that goes on whether or not its caller is cancelled."""
    task = asyncio.create_task(work)
    _unawaited_tasks.add(task)
    task.add_done_callback(_unawaited_tasks.discard)
    return task


def keep_running(work: Callable[[], Awaitable[object]], what: str, logger: logging.Logger) -> asyncio.Task[None]:
    """Start a task that runs `work`, and runs it again whenever it fails.

    `what` completes the log's sentence "The task that ...", as in "watches the engine". The caller must keep a
    reference to the task, since the event loop holds it only weakly.
    """

    async def supervise() -> None:
        while True:
            try:
                await work()
                return
            except (Exception, asyncio.CancelledError):
                # Unless this task itself is cancelled, a cancellation came from something that the work waited for.
                if task.cancelling():
                    raise
                logger.exception("The task that %s failed, and is started again.", what)
            await asyncio.sleep(RESTART_DELAY_S)

    task = asyncio.create_task(supervise(), name=what)
    return task
