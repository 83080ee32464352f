"""`vllm-router`, the vLLM project's relay in Rust, as the peer that shows how little a hop can cost."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.support.ray_cluster import free_port
from tests.support.references import ROOT

PROGRAM = ROOT / ".venv/vllm-router/bin/vllm-router"  # `make bench` installs it.


@contextlib.contextmanager
def rust_router(vllm_url: str, log: Path) -> Iterator[str]:
    """Yields its URL as soon as it is started. It listens once the server behind it does."""
    port = free_port()
    command = [PROGRAM, "--host=127.0.0.1", f"--port={port}", "--worker-urls", vllm_url, "--policy=round_robin"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    command += ["--log-level=error", "--worker-startup-check-interval=1"]
    with open(log, "wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
