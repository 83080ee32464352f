"""The README's and the manual's commands run, and their links lead somewhere.

`make run`, the README's client, `nemoserve serve` and `selftest` start a service, and are tested with others that do.
"""

import re
import subprocess
import sys

import pytest

from nemoserve.config import IngressArgs, Limits, ModelArgs
from tests.support.references import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def clone(tmp_path):
    for name in (".venv", "examples", "serve_config.yaml"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands(clone):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    finite = [line for line in lines if not re.match(r"make (run|test) |\S+/nemoserve (serve|selftest) ", line)]
    assert len(lines) - 4 == len(finite) > 3
    for line in finite:
        subprocess.run(line, shell=True, cwd=clone, check=True)
    assert (clone / "my-model/config.json").exists()
    assert "kind: RayService" in (clone / "ray.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/python-api.md", "docs/moving-from-nemo.md"])
def test_the_python_examples(clone, page):
    examples = blocks(page, "python")
    assert examples
    for example in examples:
        (clone / "example.py").write_text(example)
        subprocess.run([sys.executable, "example.py"], cwd=clone, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_every_config_key_is_in_the_manual():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "security.md"))
    keys = [key for schema in (ModelArgs, IngressArgs, Limits) for key in schema.model_fields]
    assert [key for key in keys if f"`{key}`" not in text] == []
