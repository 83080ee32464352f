"""`nemoserve batch`: answer a file of requests in OpenAI's batch format, on a Ray cluster."""

import sys
from argparse import Namespace
from pathlib import Path

from nemoserve.batch.journal import open_journal
from nemoserve_ray.batch.job import run_job
from nemoserve_ray.serve_config import models_of, read_serve_config


def run(arguments: Namespace) -> None:
    models = models_of(read_serve_config(arguments.config), served=False)
    with open_journal(Path(arguments.input), Path(arguments.output), restart=arguments.restart) as journal:
        try:
            run_job(journal, models, arguments.address)
        except KeyboardInterrupt:
            print("nemoserve: stopped. The same command goes on from here.", file=sys.stderr)
            raise
        error_count = journal.finish()
        record_count = journal.index.count("records")
        print(f"{arguments.output} has {record_count:,} records, of which {error_count:,} are errors.")
