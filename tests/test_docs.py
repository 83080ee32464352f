"""The commands in the README and the manual run, and their links lead somewhere.

Examples that need a running service are tested in tests/end_to_end.
"""

import re
import subprocess
import sys

import pytest

from nemoserve.config import IngressArgs, Limits, ModelArgs
from tests.support.manual import code_blocks
from tests.support.references import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]

STARTS_A_SERVICE = re.compile(r"make (run|test) |\S+/nemoserve (serve|selftest) ")
LOCAL_LINK = re.compile(r"\]\((?!https:)(?P<file>[^)#]*)#?(?P<anchor>[^)]*)\)")


@pytest.fixture
def clone(tmp_path):
    """A folder that has what the examples use of a clone, and in which they may write."""
    for name in (".venv", "examples", "serve_config.yaml"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def anchors_of(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_commands_run(clone):
    commands = [line for block in code_blocks("README.md", "sh") for line in block.splitlines()]
    quick_commands = [command for command in commands if not STARTS_A_SERVICE.match(command)]
    assert len(commands) - len(quick_commands) == 4, "only make run, make test, serve and selftest may be left out"
    assert len(quick_commands) > 3

    for command in quick_commands:
        subprocess.run(command, shell=True, cwd=clone, check=True)

    assert (clone / "my-model/config.json").exists()
    assert "kind: RayService" in (clone / "ray.yaml").read_text()


@pytest.mark.parametrize(
    ("page", "written"),
    [("docs/checkpoints.md", "my-model/config.json"), ("docs/adapters.md", "pirate/adapter_config.json")],
)
def test_a_pages_conversion_commands_run(clone, page, written):
    (script,) = (block for block in code_blocks(page, "sh") if "nemoserve convert" in block)
    subprocess.run(["sh", "-ec", f"PATH=.venv/bin:$PATH\n{script}"], cwd=clone, check=True)
    assert (clone / written).exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/python-api.md", "docs/moving-from-nemo.md"])
def test_a_pages_python_examples_run(clone, page):
    examples = code_blocks(page, "python")
    assert examples, f"{page} has no Python example"
    for example in examples:
        (clone / "example.py").write_text(example)
        subprocess.run([sys.executable, "example.py"], cwd=clone, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading_that_exist(page):
    for file, anchor in LOCAL_LINK.findall(page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), f"{file} does not exist"
        if anchor:
            assert anchor in anchors_of(target), f"{target.name} has no heading for #{anchor}"


def test_the_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text()
    unlisted = [page.name for page in MANUAL if f"(docs/{page.name})" not in readme]
    assert unlisted == []


def test_every_config_key_is_in_the_manual():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "security.md"))
    keys = [key for schema in (ModelArgs, IngressArgs, Limits) for key in schema.model_fields]
    undocumented = [key for key in keys if f"`{key}`" not in text]
    assert undocumented == []


def test_the_files_that_the_architecture_page_names_exist():
    sources = [str(path) for folder in ("app", "deployments", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
