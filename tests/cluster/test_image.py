"""The Dockerfile's install step, run on a stand-in for the base image: tiny packages with the real names."""

import os
import re
import shutil
import subprocess
import tomllib
import venv
import zipfile
from importlib.metadata import distribution

import pytest
import uv

from tests.support.references import ROOT

DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()
OFFERED = [
    ("nemoserve", "1", ["torch", "tqdm", "s3fs"]),
    ("torch", "2.13.0", ["nvidia-nccl-cu13==2.29.7"]),
    ("nvidia_nccl_cu13", "2.29.7", []),
    ("nvidia_nccl_cu13", "2.30.4", []),
    *((name, version, []) for name in ("tqdm", "s3fs") for version in ("1", "2")),
]
IN_THE_BASE = ["torch-2.13.0", "nvidia_nccl_cu13-2.30.4", "tqdm-2"]
PINS = "nvidia-nccl-cu13==2.29.7\ns3fs==1\ntorch==2.13.0\ntqdm==1\n"


def write_wheel(folder, name, version, needs):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", metadata + "".join(f"Requires-Dist: {each}\n" for each in needs))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{info}/{file},,\n" for file in ("METADATA", "WHEEL", "RECORD")))


class Base:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", symlinks=True)
        (self.packages,) = folder.glob("env/lib/*/site-packages")
        for name in ("wheels", "tools", "src"):
            (folder / name).mkdir()
        for package in OFFERED:
            write_wheel(folder / "wheels", *package)
        for name in IN_THE_BASE:
            shutil.unpack_archive(folder / f"wheels/{name}-py3-none-any.whl", self.packages, "zip")
        for tool in ("pip", "uv"):  # Importing pip would switch off setuptools' distutils, which vLLM needs.
            (folder / "tools" / tool).symlink_to(distribution(tool).locate_file(tool))
        (folder / "env/bin/uv").symlink_to(uv.find_uv_bin())
        shutil.copy(ROOT / "cluster/keep_base.py", folder / "src")
        (folder / "src/gpu.txt").write_text(PINS)

    def run(self, command):
        command = command.replace("'/src[s3]'", "--no-index --find-links wheels nemoserve").replace("/src/", "src/")
        environment = {"PATH": f"{self.folder}/env/bin:{os.defpath}", "PYTHONPATH": str(self.folder / "tools")}
        return subprocess.run(["sh", "-c", command], cwd=self.folder, env=environment, capture_output=True, text=True)

    def installed(self):
        return {path.stem for path in self.packages.glob("*.dist-info")}


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path)


def test_the_install_keeps_what_the_base_has_and_pins_what_it_adds(base):
    (step,) = (each for each in DOCKERFILE.replace("\\\n", "").split("&&") if "'/src[s3]'" in each)
    result = base.run(step)
    assert result.returncode == 0, result.stderr
    assert base.installed() == {*IN_THE_BASE, "nemoserve-1", "s3fs-1"}


def test_an_installer_that_takes_nccl_back_fails_the_build(base):
    result = base.run("python3 /src/keep_base.py /src/gpu.txt python3 -m pip install '/src[s3]'")
    assert result.returncode == 1
    assert "nvidia-nccl-cu13 from 2.30.4 to 2.29.7" in result.stderr


def test_an_installer_that_fails_fails_the_build(base):
    assert base.run("python3 /src/keep_base.py /src/gpu.txt sh -c 'exit 3'").returncode == 3


def test_the_dockerfile_agrees_with_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (vllm,) = (each.removeprefix("vllm==") for each in project["optional-dependencies"]["gpu"])
    assert f"ARG BASE=vllm/vllm-openai:v{vllm}\n" in DOCKERFILE
    assert set(re.findall(r"\d+\.\d+\.\d+", DOCKERFILE)) == {vllm, project["version"]}
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE)[-1] == "1000"
    rules = (ROOT / "cluster/Dockerfile.dockerignore").read_text().split()
    sent = {rule[1:] for rule in rules if rule.startswith("!")}
    assert {name for line in re.findall(r"^COPY (.*) ", DOCKERFILE, re.MULTILINE) for name in line.split()} == sent
    assert all((ROOT / name).exists() for name in sent)
