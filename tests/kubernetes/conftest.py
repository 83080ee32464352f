"""A real Kubernetes API server on loopback, which has KubeRay's CRDs. No node joins it, so no pod runs."""

import os
import shlex
import subprocess
from functools import partial
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.programs import program, require
from tests.support.ray_cluster import BIN, free_port, wait_for

START_TIMEOUT_S = 120


def run_kubectl(kubectl_command, *arguments, stdin=None):
    return subprocess.run([*kubectl_command, *arguments], input=stdin, capture_output=True, text=True)


def retry_until_success(kubectl_command, *arguments):
    run = partial(run_kubectl, kubectl_command, *arguments)
    wait_for(lambda: run().returncode == 0, lambda: run().stderr, START_TIMEOUT_S)


def write_credentials(folder):
    """Write the key that the API server signs with, and the file that makes the token `token` an admin's."""
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")


def server_commands(api_port):
    """The commands that start etcd and the API server, in the folder that has the credentials."""
    etcd_url = f"http://127.0.0.1:{free_port()}"
    etcd = [
        program("etcd"),
        "--data-dir=etcd",
        "--unsafe-no-fsync",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    api_server = [
        program("kube-apiserver"),
        f"--etcd-servers={etcd_url}",
        "--cert-dir=certs",
        f"--secure-port={api_port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--token-auth-file=tokens",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",
    ]
    return [etcd, api_server]


@pytest.fixture(scope="session")
def kubectl_command(tmp_path_factory):
    """Starts the API server, and gives the command line of a kubectl that talks to it."""
    crds = Path(require(os.environ.get("KUBERAY_CRDS"), "KUBERAY_CRDS, a folder of KubeRay's CRDs"))
    folder = tmp_path_factory.mktemp("kubernetes")
    port = free_port()
    write_credentials(folder)
    command = [
        program("kubectl"),
        f"--server=https://127.0.0.1:{port}",
        "--token=token",
        "--insecure-skip-tls-verify",
        "--kubeconfig=/dev/null",
        f"--cache-dir={folder}/cache",
    ]

    def answers():
        return run_kubectl(command, "get", "namespace", "default").returncode == 0

    with open(folder / "log", "wb") as log:
        servers = [subprocess.Popen(server, cwd=folder, stdout=log, stderr=log) for server in server_commands(port)]
    try:
        wait_for(answers, (folder / "log").read_text, START_TIMEOUT_S)
        retry_until_success(command, "create", "-f", crds)
        retry_until_success(command, "wait", "--for=condition=established", "--timeout=120s", "crd", "--all")
        yield command
    finally:
        for server in servers:
            server.kill()
            server.wait()


@pytest.fixture
def kubectl(kubectl_command):
    """A function that runs kubectl with some arguments, and returns the finished process."""
    return partial(run_kubectl, kubectl_command)


@pytest.fixture
def kubectl_path(kubectl_command, tmp_path_factory):
    """A `PATH` on which the manual's commands find `nemoserve`, and a `kubectl` for that server."""
    script = tmp_path_factory.mktemp("bin") / "kubectl"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(kubectl_command)} "$@"\n')
    script.chmod(0o755)
    return f"{script.parent}:{BIN}:{os.defpath}"
