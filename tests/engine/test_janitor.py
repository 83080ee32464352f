"""The janitor, on real processes that stand in for a replica and its engine."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.ray_cluster import alive, wait_for

# It starts an "engine", maps the shared memory that its argument names, prints the engine's pid, and waits.
OWNER = """
import mmap, subprocess, sys
from nemoserve.engine.supervision.janitor import Janitor

janitor = Janitor()
engine = subprocess.Popen(["sleep", "600"])
with open(sys.argv[1], "w+b") as file:
    file.truncate(4096)
    segment = mmap.mmap(file.fileno(), 4096)
janitor.finish_startup()
print(engine.pid, flush=True)
input()
"""


@pytest.mark.parametrize("owner_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"])
def test_the_janitor_cleans_up_after_its_owner(owner_signal):
    segment = f"/dev/shm/psm_test_{os.getpid()}"
    command = [sys.executable, "-c", OWNER, segment]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        engine = psutil.Process(int(owner.stdout.readline()))
        engine.suspend()
        assert os.path.exists(segment)
        owner.send_signal(owner_signal)
        owner.wait(60)
    wait_for(lambda: not alive(engine), lambda: "the engine is still alive", timeout=60)
    wait_for(lambda: not os.path.exists(segment), lambda: "the shared memory is still there", timeout=60)
