"""`vLLMExporter` in whole scripts, written as NeMo's users write them. Each run starts an engine."""

import json
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support.ray_cluster import free_port
from tests.support.references import NEMO_CLIENTS, TRAINED, ZARR

pytestmark = pytest.mark.slow

# The scripts take the checkpoint, `model_dir`, options as JSON and prompts as JSON. This one has no
# `if __name__ == "__main__"` guard, and never closes the exporter.
SCRIPT = """
import json, logging, sys
from nemoserve import vLLMExporter
print("the script runs")
exporter = vLLMExporter()
exporter.export(sys.argv[1], sys.argv[2], "llama", dtype="float32", **json.loads(sys.argv[3]))
assert logging.getLogger().level == logging.WARNING, "The engine has silenced the script's own warnings."
print("answers", json.dumps(exporter.forward(json.loads(sys.argv[4]), max_output_len=16)))
"""
PYTRITON_SCRIPT = """
import json, os, site, sys, sysconfig
site.PREFIXES.append(sys.argv[5])  # PyTriton finds its libraries only in a folder that `site` lists.
site.addsitedir(site.getsitepackages()[-1])
from nemoserve import vLLMExporter
exporter = vLLMExporter()
exporter.export(sys.argv[1], sys.argv[2], "llama", dtype="float32")
# Its server runs a Python of its own, which must be this release and have NumPy 1.
os.environ["LD_LIBRARY_PATH"], sys.exec_prefix = sysconfig.get_config_var("LIBDIR"), sys.argv[5]
from nemo.deploy import DeployPyTriton
from nemo.deploy.nlp import NemoQueryLLM
ports, prompts = json.loads(sys.argv[3]), json.loads(sys.argv[4])
server = DeployPyTriton(model=exporter, triton_model_name="m", address="127.0.0.1", **ports)
server.deploy()
server.run()
try:
    answers = NemoQueryLLM(f"127.0.0.1:{ports['http_port']}", "m").query_llm(prompts, max_output_len=16)
    print("answers", json.dumps(answers.tolist()))
finally:
    server.stop()
"""


def run_script(folder, script, reference, options, *more_arguments):
    """Runs the script in `folder`, checks its answers against the reference, and returns its output."""
    (folder / "script.py").write_text(script)
    cases = reference.expected["prompts"]
    prompts = [case["prompt"] for case in cases]
    arguments = [reference.path, folder / "model_dir", json.dumps(options), json.dumps(prompts), *more_arguments]
    result = subprocess.run([sys.executable, folder / "script.py", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    (answers,) = (line.removeprefix("answers ") for line in result.stdout.splitlines() if line.startswith("answers "))
    assert json.loads(answers) == [[case["greedy_text"]] for case in cases]
    return result.stdout


def weight_files_in(folder):
    """When each was written, by its path."""
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.safetensors")}


class Run(NamedTuple):
    """What one run of the script printed, and what `model_dir` held afterwards."""

    output: str
    weight_files: dict
    users_file_text: str


class Runs(NamedTuple):
    cache: Run
    cache_again: Run
    file: Run
    memory: Run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Four runs with different `weight_storage`, one after another on a `model_dir` that has a file of the user's."""
    folder = tmp_path_factory.mktemp("runs")
    model_dir = folder / "model_dir"
    model_dir.mkdir()
    users_file = model_dir / "config.json"
    users_file.write_text("mine")

    def run(weight_storage):
        output = run_script(folder, SCRIPT, ZARR, {"weight_storage": weight_storage})
        return Run(output, weight_files_in(model_dir), users_file.read_text())

    return Runs(cache=run("cache"), cache_again=run("cache"), file=run("file"), memory=run("memory"))


def test_a_script_with_no_guard_runs_once(runs):
    assert runs.cache.output.count("the script runs") == 1


def test_weight_storage_cache_reuses_the_weights(runs):
    assert runs.cache.weight_files != {}
    assert runs.cache_again.weight_files == runs.cache.weight_files


def test_weight_storage_file_writes_the_same_files_again(runs):
    assert runs.file.weight_files.keys() == runs.cache.weight_files.keys()
    assert runs.file.weight_files != runs.cache.weight_files


def test_weight_storage_memory_leaves_no_weights_on_disk(runs):
    assert runs.memory.weight_files == {}


def test_the_users_own_file_in_model_dir_survives(runs):
    assert runs.memory.users_file_text == "mine"


def test_weights_stream_into_parallel_workers(tmp_path):
    options = {"weight_storage": "memory", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    run_script(tmp_path, SCRIPT, TRAINED, options)
    assert weight_files_in(tmp_path) == {}


def test_nemos_own_server_takes_the_exporter(tmp_path):
    ports = {"http_port": free_port(), "grpc_port": free_port()}
    run_script(tmp_path, PYTRITON_SCRIPT, ZARR, ports, NEMO_CLIENTS)
