"""Read the examples out of the README and the manual, so that tests can run them as they stand."""

import re

from tests.support.references import ROOT


def code_blocks(page, language):
    """The text of each fenced block in that language. `page` is a path from the root of the repository."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
