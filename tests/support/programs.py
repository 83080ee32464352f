"""Programs that pip does not install. CONTRIBUTING.md says where they come from."""

import os
import shutil

import pytest


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This needs {what}.")
    return found


def program(name):
    return require(shutil.which(name), f"`{name}` on PATH")
