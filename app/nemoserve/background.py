"""Background tasks that never end unseen."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

RESTART_DELAY_S = 1.0


def keep_running(work: Callable[[], Awaitable[object]], what: str, logger: logging.Logger) -> asyncio.Task[None]:
    """A task that runs `work`, and runs it again whenever it fails. The caller must hold on to the task."""

    async def supervise() -> None:
        while True:
            try:
                await work()
                return
            except (Exception, asyncio.CancelledError):
                if task.cancelling():  # Else a cancellation came from something that the work was waiting for.
                    raise
                logger.exception("The task that %s failed, and is started again.", what)
            await asyncio.sleep(RESTART_DELAY_S)

    task = asyncio.create_task(supervise(), name=what)
    return task
