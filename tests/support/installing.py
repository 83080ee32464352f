"""Install nemoserve outside the checkout. uv works from the cache that `make install` filled."""

import functools
import subprocess
import sys

from tests.support.references import ROOT


def uv(folder, *words):
    result = subprocess.run(
        [sys.executable, "-m", "uv", "--offline", *words], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def build_wheel(folder):
    """Build the wheel into `folder`/dist, and return its URL."""
    uv(folder, "build", "--wheel", "--out-dir", "dist", ROOT)
    return next((folder / "dist").glob("*.whl")).as_uri()


def install(folder, url, extra=None):
    """Install from `url` into `folder`/env, which is made if need be. Returns the path of the `nemoserve` command."""
    uv(folder, "venv", "--allow-existing", "--python", sys.executable, "env")
    words = ["pip", "install", "--python", "env", "--constraints", ROOT / "constraints/cpu.txt"]
    if extra:
        (folder / "overrides.txt").write_text("torch==2.13.0\ntorchvision==0.28.0\n")
        uv(folder, *words, "--overrides", "overrides.txt", f"nemoserve[{extra}] @ {url}")
    else:
        uv(folder, *words, f"nemoserve @ {url}")
    return folder / "env/bin/nemoserve"


@functools.cache
def installed_wheel(base_temp):
    """The `nemoserve` command of one installation with vLLM, which the whole run shares."""
    folder = base_temp / "wheel"
    folder.mkdir()
    return install(folder, build_wheel(folder), "cpu")
