"""The watchdog and the janitor, on real processes that stand in for an engine."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from nemoserve.engine.supervision.watchdog import Watchdog, read_vitals
from tests.support.ray_cluster import alive, wait_for

COMPUTING, BLOCKED = "while True: pass", "input()"
OWNER = """
import mmap, subprocess, sys
from nemoserve.engine.supervision.janitor import Janitor

janitor = Janitor()
engine = subprocess.Popen(["sleep", "600"])
with open(sys.argv[1], "w+b") as file:
    file.truncate(4096)
    segment = mmap.mmap(file.fileno(), 4096)
janitor.settle()
print(engine.pid, flush=True)
input()
"""


class Engine:
    """It answers a ping only after the watchdog has looked at its process so many times."""

    steps = 0
    dead = False

    def __init__(self, process, answers_after=None):
        self.process, self.answers_after = process, answers_after
        self.looks = 0
        self.answered = asyncio.Event()

    async def ping(self):
        await self.answered.wait()
        self.dead = True

    async def vitals(self):
        self.looks += 1
        if self.looks == self.answers_after:
            self.answered.set()
        return read_vitals([self.process.pid])

    def watch(self, hang_looks=10**6):
        return Watchdog(self, self.vitals, hang_looks * 0.01, quiet_timeout_s=0.1, interval_s=0.01).wait_for_fault()


@pytest.fixture
def start():
    started = []

    def start(code):
        started.append(psutil.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


async def test_a_long_step_is_not_a_hang(start):
    engine = Engine(start(COMPUTING), answers_after=50)
    assert "died" in await engine.watch()
    assert engine.looks >= 50


async def test_a_step_that_never_ends_is(start):
    assert "hang_timeout_s" in await Engine(start(COMPUTING)).watch(hang_looks=30)


async def test_an_engine_that_is_blocked(start):
    assert "neither answered nor computed" in await Engine(start(BLOCKED)).watch()


async def test_an_engine_that_is_suspended(start):
    process = start(COMPUTING)
    process.suspend()
    assert "suspended" in await Engine(process).watch()


@pytest.mark.parametrize("reaped", [False, True])
async def test_a_death_that_the_engine_does_not_notice(start, reaped):
    process = start(BLOCKED)
    process.kill()
    wait_for(lambda: not alive(process))
    if reaped:
        process.wait()
    assert "died" in await Engine(process).watch()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_janitor_cleans_up_after_its_owner(fate):
    segment = f"/dev/shm/psm_test_{os.getpid()}"
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, segment], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        engine = psutil.Process(int(owner.stdout.readline()))
        engine.suspend()
        assert os.path.exists(segment)
        owner.send_signal(fate)
        owner.wait(60)
    wait_for(lambda: not alive(engine) and not os.path.exists(segment), timeout=60)
