import os
import subprocess
import sys

import pytest

from nemoserve import versions
from nemoserve.engine.options import EngineSpec
from nemoserve.engine.vllm_internals.standby import launch_engine
from nemoserve.errors import ConfigError
from tests.support.references import ROOT

START_A_CORE = """
from nemoserve.engine.vllm_internals.standby import _Standby
from tests.engine.test_standby import print_title

core = _Standby(None).Process(target=print_title, name="EngineCore", kwargs={})
core.start()
core.join()
"""


def print_title():
    import psutil
    from vllm.utils.system_utils import set_process_title

    set_process_title("EngineCore")
    print("title:", psutil.Process().cmdline()[0])


def test_a_core_has_its_title_though_vllm_rewrites_the_first_variable():
    """Ray gives each worker its variables in a random order."""
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | dict(os.environ)
    printed = subprocess.check_output([sys.executable, "-c", START_A_CORE], cwd=ROOT, env=environment, text=True)
    assert "title: VLLM::EngineCore" in printed


def test_an_engine_names_both_releases_before_it_loads_another_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "version_of", {"nemoserve": "1", "ray": "2.61.0", "vllm": "0.33.1"}.get)
    with pytest.raises(ConfigError, match=r"vLLM 0\.32\.0, but 0\.33\.1 is installed"):
        launch_engine(EngineSpec(tmp_path, {}, {}), "model")
