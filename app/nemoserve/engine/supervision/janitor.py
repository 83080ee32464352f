"""A small process that outlives an engine's owner, to kill what the owner started and free its shared memory.

An owner that is sent SIGKILL cleans nothing up, and a suspended engine would not notice that it had gone.

The owner creates a `Janitor`, which runs this file as a script. The script's standard input is a pipe that only the
owner holds open, so the end of that input means that the owner has ended.
"""

import os
import re
import select
import subprocess
import sys
from contextlib import suppress

import psutil

_ENGINE_SEGMENT_NAME = re.compile(r"psm_|sem\.mp-|nccl-|torch_|.*cpushm")
_INODE_COLUMN = 4  # In /proc/PID/maps.
_SCAN_INTERVAL_S = 0.5
_SUSPENSION_CHECK_INTERVAL_S = 1
_LONGEST_SUSPENSION_S = 5
_MAX_MESSAGE_BYTES = 32


class Janitor:
    """Starts a janitor for the calling process. Create it before the engine, then call `finish_startup`."""

    def __init__(self) -> None:
        # -P keeps this folder off the import path, and running the file keeps the package's imports out.
        command = [sys.executable, "-P", __file__, str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._process.wait()  # It forks, and the half that stays our child ends at once.

    def finish_startup(self, longest_suspension_s: int = _LONGEST_SUSPENSION_S) -> None:
        """Tells the janitor that start-up is over. It scans for processes once more, and then only waits.

        From here on it kills the calling process if that stays suspended for `longest_suspension_s`.
        """
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(b"%d" % longest_suspension_s)
        self._process.stdout.read(1)  # The janitor answers when it has scanned.


class _Leftovers:
    """The processes and the shared memory that the owner would leave behind if it ended."""

    def __init__(self, owner: psutil.Process) -> None:
        self._owner = owner
        self._processes = {owner}
        self._segment_paths: set[str] = set()

    def scan(self) -> None:
        for process in self._running_processes():
            with suppress(psutil.Error):
                self._processes.update(process.children(recursive=True))
        for process in self._running_processes():
            self._segment_paths |= _shared_memory_paths(process)

    def remove(self) -> None:
        janitor = psutil.Process()  # It starts as the owner's descendant, so an early scan may have found it.
        for process in self._processes - {self._owner, janitor}:
            with suppress(psutil.Error):
                process.kill()
        for path in self._segment_paths:
            with suppress(OSError):
                os.unlink(path)

    def _running_processes(self) -> list[psutil.Process]:
        return [process for process in self._processes if process.is_running()]


def _shared_memory_paths(process: psutil.Process) -> set[str]:
    """Finds the engine's files in /dev/shm that this process has mapped.

    They are matched by inode, because a semaphore is mapped under a name that it had only for a moment.
    """
    try:
        with open(f"/proc/{process.pid}/maps") as maps:
            mapped_inodes = {int(line.split()[_INODE_COLUMN]) for line in maps if "/dev/shm/" in line}
        mapped_files = [file for file in os.scandir("/dev/shm") if file.inode() in mapped_inodes]
    except OSError:
        return set()
    return {file.path for file in mapped_files if _ENGINE_SEGMENT_NAME.match(file.name)}


def _owner_wrote_or_ended(timeout_s: float) -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], timeout_s)
    return bool(readable)


def _wait_for_end(owner: psutil.Process) -> None:
    """Waits until the owner ends. One that stays suspended is killed: it holds requests, and cannot say so itself."""
    message = os.read(sys.stdin.fileno(), _MAX_MESSAGE_BYTES)  # Empty if the owner ended during start-up.
    longest_suspension_s = int(message or 0)
    suspended_s = 0
    while not _owner_wrote_or_ended(_SUSPENSION_CHECK_INTERVAL_S):
        with suppress(psutil.Error):
            is_suspended = owner.status() == psutil.STATUS_STOPPED
            suspended_s = suspended_s + _SUSPENSION_CHECK_INTERVAL_S if is_suspended else 0
            if suspended_s >= longest_suspension_s:
                owner.kill()


def _clean_up_after(owner: psutil.Process) -> None:
    leftovers = _Leftovers(owner)
    while not _owner_wrote_or_ended(_SCAN_INTERVAL_S):
        leftovers.scan()
    leftovers.scan()
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"\n")  # The answer that `Janitor.finish_startup` waits for.
    _wait_for_end(owner)
    leftovers.scan()
    leftovers.remove()


def _main() -> None:
    owner = psutil.Process(int(sys.argv[1]))
    # Ray kills a dead worker's children and process group, so the janitor leaves both.
    os.setsid()
    is_child = os.fork() == 0
    if is_child:
        _clean_up_after(owner)


if __name__ == "__main__":
    _main()
