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


def run_client(client, *words, given=None):
    return subprocess.run([*client, *words], input=given, capture_output=True, text=True)


@pytest.fixture(scope="session")
def kubectl_command(tmp_path_factory):
    """Of a client of a real API server that holds KubeRay's CRDs. No node joins it, so no pod runs."""
    crds = Path(require(os.environ.get("KUBERAY_CRDS"), "KUBERAY_CRDS, a folder of KubeRay's CRDs"))
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    commands = {
        program("etcd"): f"""--data-dir=etcd --unsafe-no-fsync --listen-client-urls={store}
            --advertise-client-urls={store} --listen-peer-urls={peers}""",
        program("kube-apiserver"): f"""--etcd-servers={store} --cert-dir=certs --secure-port={port}
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --token-auth-file=tokens --service-account-key-file=key --service-account-signing-key-file=key
            --service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24
            --disable-admission-plugins=ServiceAccount""",
    }
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=token", "--insecure-skip-tls-verify"]
    client += ["--kubeconfig=/dev/null", f"--cache-dir={folder}/cache"]

    run = partial(run_client, client)

    with open(folder / "log", "wb") as log:
        servers = [
            subprocess.Popen([name, *flags.split()], cwd=folder, stdout=log, stderr=log)
            for name, flags in commands.items()
        ]
    try:
        wait_for(lambda: run("get", "namespace", "default").returncode == 0, (folder / "log").read_text, 120)
        for words in (
            ["create", "-f", crds],
            ["wait", "--for=condition=established", "--timeout=120s", "crd", "--all"],
        ):
            wait_for(lambda words=words: run(*words).returncode == 0, lambda words=words: run(*words).stderr, 120)
        yield client
    finally:
        for server in servers:
            server.kill()
            server.wait()


@pytest.fixture
def kubectl(kubectl_command):
    return partial(run_client, kubectl_command)


@pytest.fixture
def kubectl_path(kubectl_command, tmp_path_factory):
    """A `PATH` on which the manual's commands find `nemoserve`, and a `kubectl` for that server."""
    script = tmp_path_factory.mktemp("bin") / "kubectl"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(kubectl_command)} "$@"\n')
    script.chmod(0o755)
    return f"{script.parent}:{BIN}:{os.defpath}"
