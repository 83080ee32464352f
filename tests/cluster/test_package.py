"""nemoserve installed outside the checkout. uv works from the cache that `make install` filled."""

import os
import subprocess
import sys

import pytest

from tests.references import ATLAS, ROOT
from tests.service.harness import Terminal, free_port

pytestmark = pytest.mark.slow


def uv(folder, *words):
    result = subprocess.run(
        [sys.executable, "-m", "uv", "--offline", *words], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_converts_with_no_extra_and_serves_with_one(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    url, command = f"git+{ROOT.as_uri()}", tmp_path / "env/bin/nemoserve"
    if source == "wheel":
        uv(tmp_path, "build", "--wheel", "--out-dir", "dist", ROOT)
        url = next((tmp_path / "dist").glob("*.whl")).as_uri()
    uv(tmp_path, "venv", "--python", sys.executable, "env")
    install = ["pip", "install", "--python", "env", "--constraints", ROOT / "constraints/cpu.txt"]
    uv(tmp_path, *install, f"nemoserve @ {url}")
    assert not list(tmp_path.glob("env/lib/*/site-packages/vllm"))
    for words in (["convert", ATLAS.path, "out"], ["verify", ATLAS.path, "out"]):
        subprocess.run([command, *words], cwd=tmp_path, check=True)
    assert ATLAS.logit_error(tmp_path / "out") < 1e-3

    (tmp_path / "overrides.txt").write_text("torch==2.13.0\ntorchvision==0.28.0\n")
    uv(tmp_path, *install, "--overrides", "overrides.txt", f"nemoserve[cpu] @ {url}")
    service = Terminal()
    words = ["serve", ATLAS.path, "--port", service.port, "--grpc-port", free_port(), "--dtype", "float32"]
    service.start([command, *map(str, words)], tmp_path, cwd=tmp_path, PATH=os.defpath)
    try:
        service.wait_for_text("curl ")
        service.assert_greedy("atlas", ATLAS)
        assert "<h1>nemoserve" in service.http.get("/").text
    finally:
        service.interrupt()
