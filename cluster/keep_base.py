"""Runs an installer in the image, and fails if that changed the base's vLLM, torch or NVIDIA libraries.

    python3 keep_base.py PINS COMMAND...

vLLM's image holds some of them at other versions than torch asks for, such as a later NCCL, and an installer would
put those back. So uv is told to override them with what is there. Packages that the base lacks follow the file PINS.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

KEPT = re.compile(r"(vllm|torch|triton|nvidia-).*")


def normalized(name: str) -> str:
    """The one spelling of a package's name by which installers compare it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in distributions():
        versions.setdefault(normalized(package.name), package.version)  # Of two copies, Python imports the first.
    return versions


def pinned_package(pin: str) -> str:
    name, _, _ = pin.partition("==")
    return normalized(name)


def run_installer(command: Sequence[str], overrides: list[str], constraints: list[str]) -> int:
    """Returns its exit status. uv takes both lists of requirements from files that its environment names."""
    with tempfile.TemporaryDirectory() as folder:
        overrides_file = Path(folder, "overrides.txt")
        overrides_file.write_text("".join(f"{line}\n" for line in overrides))
        constraints_file = Path(folder, "constraints.txt")
        constraints_file.write_text("".join(f"{line}\n" for line in constraints))
        for_uv = {"UV_OVERRIDE": str(overrides_file), "UV_CONSTRAINT": str(constraints_file)}
        return subprocess.run(command, env=os.environ | for_uv).returncode


def require_unchanged(kept: dict[str, str]) -> None:
    now = installed_versions()
    changes = [
        f"{name} from {version} to {now.get(name, 'none')}"
        for name, version in kept.items()
        if now.get(name) != version
    ]
    if changes:
        sys.exit(f"The install changed the base's {', '.join(changes)}. vLLM's kernels were built for those.")


def main(pins_file: str, *command: str) -> None:
    base = installed_versions()
    kept = {name: version for name, version in base.items() if KEPT.fullmatch(name)}
    overrides = [f"{name}=={version}" for name, version in kept.items()]
    pins = Path(pins_file).read_text().splitlines()
    constraints = [pin for pin in pins if pinned_package(pin) not in base]
    if exit_status := run_installer(command, overrides, constraints):
        sys.exit(exit_status)
    require_unchanged(kept)


if __name__ == "__main__":
    main(*sys.argv[1:])
