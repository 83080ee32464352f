"""Command lines that several tests run, from the folder that the fixture `working_folder` makes."""

import sys

from tests.support.references import ATLAS

NEMOSERVE = [sys.executable, "-m", "nemoserve"]
COMMANDS_ON_RAY = {
    "check": ["check", "serve_config.yaml"],
    "serve": ["serve", ATLAS.path],
    "deploy-triton": ["deploy-triton", "-nc", ATLAS.path, "-tmn", "atlas", "-mml", "256"],
    "batch": ["batch", "in.jsonl", "out.jsonl"],
}
