"""What `nemoserve batch` does, for the run's model. It needs its own process, as a batch connects to Ray itself."""

import json
import sys
from functools import partial
from pathlib import Path

from nemoserve.batch.opening import open_journal
from nemoserve.config import ModelArgs, parse
from nemoserve.errors import NemoserveError
from nemoserve_ray.batch.job import run_job
from nemoserve_ray.selftest.engine import start_engine_in

MODEL, INPUT, OUTPUT = "selftest", "requests.jsonl", "answers.jsonl"


def main(folder: Path, address: str, args: ModelArgs) -> None:
    with open_journal(folder / INPUT, folder / OUTPUT, restart=False) as journal:
        run_job(journal, {MODEL: args}, address, partial(start_engine_in, folder))
        journal.finish()


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2], parse(ModelArgs, json.loads(sys.argv[3])))
    except NemoserveError as error:
        sys.exit(str(error))
