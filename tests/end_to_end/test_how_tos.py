"""The manual's examples of tool calling and structured output run as they stand, and print what their comments say."""

import re
import subprocess
import sys

import pytest

from tests.support.manual import code_blocks
from tests.support.ray_cluster import Terminal

pytestmark = pytest.mark.slow

TOOL_CALLING = "docs/tool-calling.md"
STRUCTURED_OUTPUT = "docs/structured-output.md"
PORT_IN_THE_MANUAL = "8000"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The service that the page on tool calling starts. Its `chat` is the default config's model, plus a parser."""
    folder = tmp_path_factory.mktemp("how_tos")
    service = Terminal()
    (config_text,) = code_blocks(TOOL_CALLING, "yaml")
    config = folder / "tools.yaml"
    config.write_text(config_text.replace(PORT_IN_THE_MANUAL, str(service.port)))
    service.start(["make", "run", f"CONFIG={config}"], folder)
    try:
        service.wait_for_text("curl ")
        service.wait_for_phase("chat", "ready")
        yield service
    finally:
        service.interrupt()


@pytest.mark.parametrize("page", [TOOL_CALLING, STRUCTURED_OUTPUT])
def test_a_pages_examples_print_what_their_comments_say(service, page):
    examples = code_blocks(page, "python")
    assert examples, f"{page} has no Python example"
    for example in examples:
        program = example.replace(PORT_IN_THE_MANUAL, str(service.port))
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        promised_lines = re.findall(r"^# (.*)", example, re.MULTILINE)
        assert result.stdout.splitlines() == promised_lines
