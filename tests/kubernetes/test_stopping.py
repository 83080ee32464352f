"""A worker pod's preStop hook, run by a real shell beside real processes."""

import os
import subprocess
import sys

import pytest

from tests.kubernetes.manifests import container, manifest, pods_of, write_config
from tests.support.ray_cluster import wait_for

# It takes the title that it is given, prints a line to say that it has, and stays until it is killed.
TITLED_PROGRAM = """
import setproctitle, sys
setproctitle.setproctitle(sys.argv[1])
print(flush=True)
sys.stdin.read()
"""


class Pod:
    """A stand-in for a worker pod. The commands that its hook calls are scripts that leave files in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        _, worker = pods_of(manifest(write_config(folder, a={})))
        self.hook_command = container(worker)["lifecycle"]["preStop"]["exec"]["command"]
        # A pod sees only its own processes, the hook's shell and its `grep` among them. This folder is its /proc.
        (folder / "proc").mkdir()
        (folder / "proc/0").symlink_to("/proc/self")
        (folder / "bin").mkdir()
        stand_ins = {
            "ray": 'echo "$@" >> drained',
            "python3": "cat partners 2>/dev/null",
            "sleep": "touch waited; /bin/sleep 0.05",
        }
        for name, script in stand_ins.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / name).chmod(0o755)

    def _run(self, command, **options):
        process = subprocess.Popen(command, cwd=self.folder, **options)
        self.processes.append(process)
        (self.folder / f"proc/{process.pid}").symlink_to(f"/proc/{process.pid}")
        return process

    def start_process(self, title):
        command = [sys.executable, "-c", TITLED_PROGRAM, title]
        process = self._run(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    def start_hook(self):
        command = [word.replace("/proc/", "proc/") for word in self.hook_command]
        return self._run(command, env={"PATH": f"{self.folder / 'bin'}:{os.defpath}"})

    @property
    def has_waited(self):
        return (self.folder / "waited").exists()


@pytest.fixture
def pod(tmp_path):
    pod = Pod(tmp_path)
    yield pod
    for process in pod.processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    "title",
    [
        "ray::ServeReplica:llama:Replica",
        "ray::RayWorkerProc",
        "ray::RayWorkerProc.run",
        "ray::CpuWorker.initialize_worker",
        "VLLM::Worker",
        "VLLM::Worker_PP1_TP0",
    ],
)
def test_a_pod_stays_until_its_replica_or_worker_has_gone(pod, title):
    process = pod.start_process(title)
    hook = pod.start_hook()
    wait_for(lambda: pod.has_waited or hook.poll() is not None)
    assert hook.poll() is None, "The hook ended while the process still ran."
    process.kill()
    assert hook.wait(60) == 0


def test_a_pod_with_only_rays_own_processes_drains_and_stops_at_once(pod):
    for title in ("ray::IDLE", "ray::IDLE_SpillWorker", "ray::HAProxyManager", "ray::DashboardAgent"):
        pod.start_process(title)
    hook = pod.start_hook()
    wait_for(lambda: pod.has_waited or hook.poll() is not None)
    assert not pod.has_waited
    assert (pod.folder / "drained").read_text().startswith("drain-node ")


def test_a_pod_drains_the_other_nodes_of_its_replica_before_its_own(pod):
    (pod.folder / "partners").write_text("aa bb\n")
    assert pod.start_hook().wait(60) == 0
    calls = (pod.folder / "drained").read_text().splitlines()
    assert [call.partition("--node-id ")[2] for call in calls] == ["aa", "bb", ""]
