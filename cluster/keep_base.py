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
from importlib.metadata import distributions
from pathlib import Path

KEPT = re.compile(r"(vllm|torch|triton|nvidia-).*")


def normalized(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def installed():
    # Of two copies of a package, Python imports the first.
    return {normalized(each.name): each.version for each in reversed(list(distributions()))}


def main(pins_file, *command):
    before = installed()
    kept = {name: version for name, version in before.items() if KEPT.fullmatch(name)}
    pins = [pin for pin in Path(pins_file).read_text().splitlines() if normalized(pin.partition("==")[0]) not in before]
    with tempfile.TemporaryDirectory() as folder:
        overrides, constraints = Path(folder, "overrides.txt"), Path(folder, "constraints.txt")
        overrides.write_text("".join(f"{name}=={version}\n" for name, version in kept.items()))
        constraints.write_text("".join(f"{pin}\n" for pin in pins))
        for_uv = {"UV_OVERRIDE": str(overrides), "UV_CONSTRAINT": str(constraints)}
        if status := subprocess.run(command, env=os.environ | for_uv).returncode:
            sys.exit(status)
    after = installed()
    changed = [
        f"{name} from {version} to {after.get(name, 'none')}"
        for name, version in kept.items()
        if after.get(name) != version
    ]
    if changed:
        sys.exit(f"The install changed the base's {', '.join(changed)}. vLLM's kernels were built for those.")


if __name__ == "__main__":
    main(*sys.argv[1:])
