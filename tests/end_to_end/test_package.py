"""nemoserve installed outside the checkout."""

import os
import subprocess

import pytest

from tests.end_to_end.selftest_runs import ALL_PASSED, SelftestRun
from tests.support.installing import build_wheel, install, installed_wheel
from tests.support.ray_cluster import Terminal, free_port
from tests.support.references import ATLAS, ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_converts_with_no_extra_and_serves_with_one(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Else each of its processes compiles vLLM anew.
    url = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    command = install(tmp_path, url)
    assert not list(tmp_path.glob("env/lib/*/site-packages/vllm"))
    for words in (["convert", ATLAS.path, "out"], ["verify", ATLAS.path, "out"]):
        subprocess.run([command, *words], cwd=tmp_path, check=True)
    assert ATLAS.logit_error(tmp_path / "out") < 1e-3

    install(tmp_path, url, "cpu")
    service = Terminal()
    words = ["serve", ATLAS.path, "--port", service.port, "--grpc-port", free_port(), "--dtype", "float32"]
    service.start([command, *map(str, words)], tmp_path, cwd=tmp_path, PATH=os.defpath)
    try:
        service.wait_for_text("curl ")
        service.assert_greedy("atlas", ATLAS)
        assert "<h1>nemoserve" in service.http.get("/").text
    finally:
        service.interrupt()


def test_the_selftest_passes_in_parallel_and_leaves_nothing_behind(tmp_path, tmp_path_factory):
    layout = ["--tensor-parallel-size", "2", "--pipeline-parallel-size", "2"]
    with SelftestRun(tmp_path, [installed_wheel(tmp_path_factory.getbasetemp()), "selftest", *layout]) as run:
        run.wait()

        assert run.results == ALL_PASSED, run.printed
        assert run.exit_status == 0
        assert "device cpu, TP 2, PP 2" in run.stdout
        assert "Ray 2.61.0, vLLM 0.32.0" in run.stdout
        assert run.processes_left == []
        assert run.files_left == []
