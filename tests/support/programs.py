"""Programs that pip does not install. CONTRIBUTING.md says where they come from."""

import os
import shutil

import pytest


def require(found, what):
    """Return `found`, or else skip the test for want of `what`. CI must have everything, so there the test fails."""
    if found:
        return found
    if os.environ.get("CI"):
        pytest.fail(f"This needs {what}.")
    return pytest.skip(f"This needs {what}.")


def program(name):
    """The path of a program that the test cannot do without."""
    return require(shutil.which(name), f"`{name}` on PATH")
