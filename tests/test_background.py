import asyncio
import logging

import pytest

from nemoserve import background
from nemoserve.background import keep_running

PATIENCE_S = 60


@pytest.mark.parametrize("failure", [RuntimeError("broken"), asyncio.CancelledError()], ids=["error", "cancellation"])
async def test_a_background_task_that_fails_is_logged_and_started_again(failure, caplog, monkeypatch):
    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    failures, running_again = [failure], asyncio.Event()

    async def work():
        if failures:
            raise failures.pop()
        running_again.set()
        await asyncio.Event().wait()

    task = keep_running(work, "counts sheep", logging.getLogger(__name__))
    await asyncio.wait_for(running_again.wait(), PATIENCE_S)
    assert "The task that counts sheep failed" in caplog.text
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
