"""vLLM's and Ray's private interfaces are each used in one place, so that an upgrade has one place to check."""

import ast
import re

import pytest

from tests.support.references import ROOT

VLLM_INTERNALS = ROOT / "app/nemoserve/engine/vllm_internals"
RAY_INTERNALS = ROOT / "deployments/nemoserve_ray/ray_internals.py"
SOURCES = sorted([*ROOT.glob("app/**/*.py"), *ROOT.glob("deployments/**/*.py")])
ORDINARY_SOURCES = [path for path in SOURCES if path != RAY_INTERNALS and VLLM_INTERNALS not in path.parents]

PRIVATE_RAY_MODULE = re.compile(r"ray\.(.*\b_\w|experimental\b|serve\.context\b)")
NAMEDTUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def imported_names(source):
    """The full dotted name of everything that the source imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def vllm_imports(source):
    """vLLM promises little beyond its command line, so all of it counts as private."""
    return [name for name in imported_names(source) if name.split(".")[0] == "vllm"]


def private_ray_imports(source):
    return [name for name in imported_names(source) if PRIVATE_RAY_MODULE.match(name)]


def private_attributes_of_others(source):
    """An object of vLLM's or Ray's can arrive without an import, so no other object's `_attribute` may be used."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Attribute) or not re.match(r"_[^_]", node.attr) or node.attr in NAMEDTUPLE_API:
            continue
        if ast.unparse(node.value) not in ("self", "cls", "super()") and ast.unparse(node) != "os._exit":
            found.append(ast.unparse(node))
    return found


def uses_in(paths, find):
    return [f"{path.relative_to(ROOT)}: {use}" for path in paths for use in find(path.read_text())]


def test_vllm_is_imported_only_in_vllm_internals():
    assert uses_in([*ORDINARY_SOURCES, RAY_INTERNALS], vllm_imports) == []


def test_rays_private_modules_are_imported_only_in_ray_internals():
    assert uses_in([path for path in SOURCES if path != RAY_INTERNALS], private_ray_imports) == []


def test_private_attributes_are_used_only_in_those_two_places():
    assert uses_in(ORDINARY_SOURCES, private_attributes_of_others) == []


@pytest.mark.parametrize(
    ("find", "source"),
    [
        (vllm_imports, "def start():\n    from vllm.v1.engine import utils"),
        (vllm_imports, "import vllm"),
        (private_ray_imports, "from ray._private.state import state"),
        (private_ray_imports, "from ray.serve import _run"),
        (private_ray_imports, "from ray.experimental import internal_kv"),
        (private_attributes_of_others, "ray._private.worker.global_worker"),
        (private_attributes_of_others, "self._handle._init_router()"),
    ],
)
def test_such_a_use_would_be_found(find, source):
    assert find(source) != []
