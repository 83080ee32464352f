"""The watchdog, on real processes that stand in for an engine."""

import asyncio
import contextlib
import subprocess
import sys

import psutil
import pytest

from nemoserve.engine.supervision.watchdog import Watchdog, read_vitals
from tests.support.ray_cluster import alive, wait_for

COMPUTING = "while True: pass"
BLOCKED = "input()"
CHECK_INTERVAL_S = 0.01


class FakeEngine:
    """It answers a ping only after the watchdog has checked its process so many times, or else never.

    Having answered, it reports itself dead, since nothing but a fault ends the watch.
    """

    steps = 0
    dead = False

    def __init__(self, process, answers_after_checks=None):
        self.process = process
        self.answers_after_checks = answers_after_checks
        self.checks = 0
        self.may_answer = asyncio.Event()

    async def ping(self):
        await self.may_answer.wait()
        self.dead = True

    async def vitals(self):
        self.checks += 1
        if self.checks == self.answers_after_checks:
            self.may_answer.set()
        return read_vitals([self.process.pid])


async def fault_of(engine, hang_after_checks=10**6):
    hang_timeout_s = hang_after_checks * CHECK_INTERVAL_S
    watchdog = Watchdog(engine, engine.vitals, hang_timeout_s, quiet_timeout_s=0.1, interval_s=CHECK_INTERVAL_S)
    return await watchdog.wait_for_fault()


@pytest.fixture
def start_python():
    processes = []

    def start(code):
        process = psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)
        processes.append(process)
        return process

    yield start
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


async def test_a_long_step_is_not_a_hang(start_python):
    engine = FakeEngine(start_python(COMPUTING), answers_after_checks=50)
    assert "died" in await fault_of(engine)
    assert engine.checks >= 50


async def test_a_step_that_never_ends_is_a_hang(start_python):
    engine = FakeEngine(start_python(COMPUTING))
    assert "hang_timeout_s" in await fault_of(engine, hang_after_checks=30)


async def test_an_engine_that_is_blocked_is_reported(start_python):
    engine = FakeEngine(start_python(BLOCKED))
    assert "neither answered nor computed" in await fault_of(engine)


async def test_an_engine_that_is_suspended_is_reported(start_python):
    process = start_python(COMPUTING)
    process.suspend()
    assert "suspended" in await fault_of(FakeEngine(process))


@pytest.mark.parametrize("reaped", [False, True], ids=["zombie", "reaped"])
async def test_a_death_that_the_engine_does_not_notice_is_reported(start_python, reaped):
    process = start_python(BLOCKED)
    process.kill()
    wait_for(lambda: not alive(process))
    if reaped:
        process.wait()
    assert "died" in await fault_of(FakeEngine(process))
