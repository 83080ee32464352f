"""Run `nemoserve selftest` on a disk of its own, where all that it leaves behind can be seen."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.programs import require
from tests.support.ray_cluster import alive, kill_all, wait_for
from tests.support.references import ROOT

CHECKS = [
    "ray",
    "convert",
    "devices",
    "start",
    "tokens",
    "adapter",
    "streaming",
    "triton",
    "resumption",
    "abort",
    "swap",
    "batch",
    "cleanup",
]
ALL_PASSED = dict.fromkeys(CHECKS, "passed")
SABOTAGED = [sys.executable, "-P", Path(__file__).with_name("sabotage.py")]  # Takes the faults, then the arguments.


class OwnDisk:
    """A /tmp, a /dev/shm and a home folder that no other process sees."""

    def __init__(self, folder, *, joins_ray=False):
        can_mount = subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0
        require(can_mount, "a mount namespace")
        self._tmp = folder / "tmp"
        self._shm = folder / "shm"
        self.home = folder / "home"
        self._places = [self._tmp, self._shm, self.home]
        for place in self._places:
            place.mkdir(parents=True)
        needed = [folder, ROOT, Path(sys.prefix)]
        if joins_ray:
            needed.append(Path("/tmp/ray"))
        # Those folders of the real /tmp that hold something needed stay visible.
        self._shared = {path.parts[2] for path in needed if path.is_relative_to("/tmp")}
        for name in self._shared:
            (self._tmp / name).mkdir()

    def command(self, words):
        """The command that runs `words` on this disk."""
        mounts = [["--bind", f"/tmp/{name}", self._tmp / name] for name in self._shared]
        mounts += [["--bind", self._shm, "/dev/shm"], ["--rbind", self._tmp, "/tmp"]]
        script = "".join(f"mount {shlex.join(map(str, mount))} && " for mount in mounts) + 'exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, "sh", *map(str, words)]

    @property
    def files(self):
        return [path for place in self._places for path in place.rglob("*") if path.name not in self._shared]


class SelftestRun(contextlib.AbstractContextManager):
    """A running self-test: what it prints, and which processes and files it leaves."""

    def __init__(self, folder, command):
        joins_ray = "--address" in command
        self._disk = OwnDisk(folder)
        self._stdout = folder / "stdout"
        self._stderr = folder / "stderr"
        # Without bytecode, each process of a fresh installation would compile vLLM anew.
        unset = {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "NEMOSERVE_CACHE_DIR", "RAY_ADDRESS", "TMPDIR"}
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        if not joins_ray:  # A driver that joins has the disk and the home folder of its node.
            command = self._disk.command(command)
            environment["HOME"] = str(self._disk.home)
            environment.pop("RAY_AUTH_MODE", None)
        with open(self._stdout, "wb") as stdout, open(self._stderr, "wb") as stderr:
            self.process = psutil.Popen(
                command,
                cwd=self._disk.home,
                env=environment,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._family = {self.process}

    def wait(self, until=lambda: False):
        """Wait until the run ends or the condition holds, and meanwhile note each process that the run starts."""

        def is_over():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._family.update(self.process.children(recursive=True))
            return until() or self.process.poll() is not None

        wait_for(is_over, lambda: self.printed, timeout=850)

    @property
    def exit_status(self):
        return self.process.returncode

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def printed(self):
        return self.stdout + self._stderr.read_text()

    @property
    def results(self):
        """The result of each check that has been printed so far, by its name."""
        lines = re.findall(r"^(passed|FAILED|skipped) +(\w+) +\d+\.\d s ", self.printed, re.MULTILINE)
        return {name: result for result, name in lines}

    @property
    def processes_left(self):
        return list(filter(alive, self._family))

    @property
    def files_left(self):
        return self._disk.files

    def __exit__(self, *_):
        print(self.printed)
        if alive(self.process):
            self.process.terminate()
        self.wait()
        kill_all(self.processes_left)
