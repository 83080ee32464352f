"""What needs no engine imports none, since those imports take many seconds."""

import subprocess
import sys

from tests.support.references import Reference

HEAVY_MODULES = ("torch", "vllm", "transformers", "ray")
GEMMA = Reference("nemo1-gemma-zarr")  # Its conversion needs arithmetic.


def imported_by(code, modules):
    """Those of `modules` that a new process has imported once it has run `code`."""
    probe = f"import sys\n{code}\nprint('IMPORTED', *(name for name in {modules!r} if name in sys.modules))"
    printed = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout
    return printed.rpartition("IMPORTED")[2].split()


def test_convert_imports_nothing_heavy(tmp_path):
    code = f"from nemoserve.cli.main import main; assert not main(['convert', '{GEMMA.path}', '{tmp_path}/out'])"
    assert imported_by(code, HEAVY_MODULES) == []


def test_inspect_imports_not_even_numpy():
    code = f"from nemoserve.cli.main import main; assert not main(['inspect', '{GEMMA.path}'])"
    assert imported_by(code, (*HEAVY_MODULES, "numpy", "fsspec", "pydantic")) == []


def test_the_builders_and_the_ingress_import_neither_torch_nor_vllm():
    assert imported_by("import nemoserve_ray.applications", HEAVY_MODULES) == ["ray"]
