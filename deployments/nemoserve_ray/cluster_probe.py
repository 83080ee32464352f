"""Ask a Ray cluster for its nodes, from a process of its own.

`ray.init` waits many minutes for a cluster that does not answer. It has no timeout, and meanwhile it ignores SIGTERM
and Ctrl-C, so the only way to give up is to end the process that called it.
"""

import json
import logging
import signal
import subprocess
import sys

import ray

from nemoserve.errors import ConfigError

TIMEOUT_S = 10
_RAY_CLIENT_TIMEOUT_S = 30  # At a ray:// address the cluster first starts a process for each client.


def live_nodes() -> list[dict[str, float]]:
    """Return the resources of each node of the cluster that this process has joined."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def ask_for_nodes(address: str) -> list[dict[str, float]]:
    """Return the resources of each node of the cluster at `address`, or raise ConfigError if it does not answer."""
    timeout_s = _RAY_CLIENT_TIMEOUT_S if address.startswith("ray://") else TIMEOUT_S
    # `-P` keeps a file of the user's, such as ray.py in the working folder, from being imported.
    command = [sys.executable, "-P", "-m", __name__, address, str(timeout_s)]
    probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if probe.returncode == 0:
        return list(json.loads(_last_line(probe.stdout)))
    timed_out = probe.returncode == -signal.SIGALRM
    cause = f"it gave no answer in {timeout_s} s" if timed_out else _last_line(probe.stderr).rstrip(".")
    where = "on this machine" if address == "auto" else f"at {address}"
    raise ConfigError(
        f"Cannot reach the Ray cluster {where}: {cause}. Check --address or RAY_ADDRESS, where `local` means none."
    )


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _print_nodes(address: str, timeout_s: int) -> None:
    """This is all that the probing process does. Its last line on stdout is the answer, or on stderr the error."""
    # The kernel ends this process, whatever it is stuck in, and even if its parent is gone by then.
    # The time counts from here, so that a slow import on a busy machine is not blamed on the cluster.
    signal.alarm(timeout_s)
    try:
        with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
            nodes = live_nodes()
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        sys.exit(" ".join(str(error).split()))
    signal.alarm(0)
    print(json.dumps(nodes))


if __name__ == "__main__":
    _print_nodes(sys.argv[1], int(sys.argv[2]))
