"""The commands give up on a Ray cluster that does not answer. No cluster is started here."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from nemoserve.errors import ConfigError
from nemoserve_ray import cluster_probe, ray_internals
from nemoserve_ray.hardware import require_reachable
from tests.cli.commands import COMMANDS_ON_RAY, NEMOSERVE
from tests.support.references import run_cli

pytestmark = pytest.mark.usefixtures("working_folder")


@pytest.fixture
def silent_socket():
    """The kernel accepts connections to it, and nothing ever answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(cluster_probe, "TIMEOUT_S", 1)


def address_of(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.timeout(120, method="thread")  # A `ray.init` that waits takes no signal.
@pytest.mark.parametrize("command", COMMANDS_ON_RAY)
def test_a_command_gives_up_on_a_ray_that_does_not_answer(command, silent_socket, short_timeout, monkeypatch, capsys):
    monkeypatch.setenv("RAY_ADDRESS", address_of(silent_socket))
    status, printed = run_cli(capsys, *COMMANDS_ON_RAY[command])
    assert status == 1
    assert f"Cannot reach the Ray cluster at {address_of(silent_socket)}: it gave no answer in 1 s" in printed


def test_auto_gives_up_on_a_port_that_refuses(short_timeout, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address_of(not_listening))
        with pytest.raises(ConfigError, match=f"Cannot reach the Ray cluster at {address_of(not_listening)}"):
            require_reachable("auto")


def test_an_address_that_ray_cannot_read_is_refused_with_rays_reason():
    with pytest.raises(ConfigError, match="Invalid address format: nonsense"):
        require_reachable("nonsense")


def test_check_leaves_alone_a_cluster_that_it_was_not_told_of(monkeypatch, capsys):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setattr(ray_internals, "local_cluster_is_running", lambda: True)
    monkeypatch.setattr("nemoserve_ray.hardware.ask_for_nodes", pytest.fail)
    status, printed = run_cli(capsys, "check")
    assert status == 0
    assert "Available: this machine has" in printed


@pytest.mark.parametrize(("stop_signal", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_check_ends_on_a_signal_while_ray_is_silent(stop_signal, status, silent_socket):
    process = subprocess.Popen(
        [*NEMOSERVE, "check", "--address", address_of(silent_socket)],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )
    try:
        silent_socket.settimeout(120)
        connection, _ = silent_socket.accept()  # From here on, the command is waiting for Ray.
        with connection:
            process.send_signal(stop_signal)
            _, stderr = process.communicate(timeout=60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status
    assert stderr == b""
