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
# The wheels that the installer can choose from: name, version and requirements.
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


class BaseImage:
    """A virtual environment that stands for vLLM's image, beside the files that the Dockerfile copies into it."""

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
        """Run a command of the Dockerfile, with its paths pointed into the folder."""
        command = re.sub(r"'/src\[.*?\]'", "--no-index --find-links wheels nemoserve", command).replace("/src/", "src/")
        environment = {"PATH": f"{self.folder}/env/bin:{os.defpath}", "PYTHONPATH": str(self.folder / "tools")}
        return subprocess.run(["sh", "-c", command], cwd=self.folder, env=environment, capture_output=True, text=True)

    def installed(self):
        return {path.stem for path in self.packages.glob("*.dist-info")}


@pytest.fixture
def base(tmp_path):
    return BaseImage(tmp_path)


def test_the_install_keeps_what_the_base_has_and_pins_what_it_adds(base):
    commands = DOCKERFILE.replace("\\\n", "").split("&&")
    (install_step,) = (command for command in commands if "'/src[s3,gcs,azure,prefill]'" in command)
    result = base.run(install_step)
    assert result.returncode == 0, result.stderr
    assert base.installed() == {*IN_THE_BASE, "nemoserve-1", "s3fs-1"}


def test_an_installer_that_takes_nccl_back_fails_the_build(base):
    result = base.run("python3 /src/keep_base.py /src/gpu.txt python3 -m pip install '/src[s3]'")
    assert result.returncode == 1
    assert "nvidia-nccl-cu13 from 2.30.4 to 2.29.7" in result.stderr


def test_an_installer_that_fails_fails_the_build(base):
    assert base.run("python3 /src/keep_base.py /src/gpu.txt sh -c 'exit 3'").returncode == 3


def test_the_dockerfile_names_the_versions_of_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (vllm_requirement,) = project["optional-dependencies"]["gpu"]
    vllm_version = vllm_requirement.removeprefix("vllm==")
    assert f"ARG BASE=vllm/vllm-openai:v{vllm_version}\n" in DOCKERFILE
    assert set(re.findall(r"\d+\.\d+\.\d+", DOCKERFILE)) == {vllm_version, project["version"]}


def test_the_image_does_not_run_as_root():
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE)[-1] == "1000"


def test_the_build_context_holds_just_what_the_dockerfile_copies():
    rules = (ROOT / "cluster/Dockerfile.dockerignore").read_text().split()
    in_context = {rule.removeprefix("!") for rule in rules if rule.startswith("!")}
    copied = {name for sources in re.findall(r"^COPY (.*) ", DOCKERFILE, re.MULTILINE) for name in sources.split()}
    assert copied == in_context
    assert [name for name in in_context if not (ROOT / name).exists()] == []
