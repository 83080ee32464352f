"""A small process that outlives an engine's owner, to kill what the owner started and free its shared memory.

An owner that is sent SIGKILL cleans nothing up, and a suspended engine would not notice that it had gone.
"""

import os
import re
import select
import subprocess
import sys
from contextlib import suppress

import psutil

_ENGINE_SEGMENT = re.compile(r"psm_|sem\.mp-|nccl-|torch_|.*cpushm")
_LOOK_INTERVAL_S = 0.5
_LONGEST_SUSPENSION_S = 5


class Janitor:
    """Guards the calling process. It is told of that process's end by a pipe that only that process holds open."""

    def __init__(self) -> None:
        # -P keeps this folder off the import path, and running the file keeps the package's imports out.
        command = [sys.executable, "-P", __file__, str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._process.wait()  # It forks, and the half that stays our child ends at once.

    def settle(self, longest_suspension_s: int = _LONGEST_SUSPENSION_S) -> None:
        """Start-up is over: the janitor takes a last look, and then only waits."""
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(b"%d" % longest_suspension_s)
        self._process.stdout.read(1)


def _segments(process: psutil.Process) -> set[str]:
    """Matched by inode, because a semaphore is mapped under a name that it had only for a moment."""
    with suppress(OSError), open(f"/proc/{process.pid}/maps") as maps:
        inodes = {int(line.split()[4]) for line in maps if "/dev/shm/" in line}
        return {
            each.path for each in os.scandir("/dev/shm") if each.inode() in inodes and _ENGINE_SEGMENT.match(each.name)
        }
    return set()


def _wait_for_end(owner: psutil.Process) -> None:
    """A suspended owner is ended too: it holds requests, and cannot say so itself."""
    longest_s = int(os.read(0, 32) or 0)  # The word that start-up is over, unless the owner ended first.
    suspended_s = 0
    while not select.select([sys.stdin], [], [], 1)[0]:
        with suppress(psutil.Error):
            suspended_s = suspended_s + 1 if owner.status() == psutil.STATUS_STOPPED else 0
            if suspended_s >= longest_s:
                owner.kill()


def _watch(owner: psutil.Process) -> None:
    family = {owner}
    segments: set[str] = set()

    def look() -> None:
        for process in [member for member in family if member.is_running()]:
            with suppress(psutil.Error):
                family.update(process.children(recursive=True))
        segments.update(*(_segments(process) for process in family if process.is_running()))

    while not select.select([sys.stdin], [], [], _LOOK_INTERVAL_S)[0]:
        look()
    look()
    with suppress(BrokenPipeError):
        os.write(1, b"\n")
    _wait_for_end(owner)
    look()
    for process in family - {owner, psutil.Process()}:  # At first the janitor is of the family too.
        with suppress(psutil.Error):
            process.kill()
    for path in segments:
        with suppress(OSError):
            os.unlink(path)


if __name__ == "__main__":
    _owner = psutil.Process(int(sys.argv[1]))
    # Ray kills a dead worker's children and process group, so the janitor leaves both.
    os.setsid()
    if not os.fork():
        _watch(_owner)
