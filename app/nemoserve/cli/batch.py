"""`nemoserve batch`: answer a table of rows, or a file of requests in OpenAI's batch format, on a Ray cluster."""

import sys
from argparse import Namespace
from collections.abc import Mapping

from nemoserve.batch.journal import Journal
from nemoserve.batch.opening import open_journal
from nemoserve.batch.tables.batch import TableBatch
from nemoserve.cli.table_flags import row_requests
from nemoserve.config import ModelArgs
from nemoserve_ray.batch.job import run_job
from nemoserve_ray.serve_config import models_of, read_serve_config


def run(arguments: Namespace) -> None:
    models = models_of(read_serve_config(arguments.config), served=False)
    requests = row_requests(arguments, models)
    if requests is None:
        with open_journal(arguments.input, arguments.output, restart=arguments.restart) as journal:
            error_count = _answer(journal, models, arguments.address)
            record_count = journal.index.count("records")
        print(f"{arguments.output} has {record_count:,} records, of which {error_count:,} are errors.")
        return
    batch = TableBatch(arguments.input, arguments.output, requests)
    with batch.open_journal(restart=arguments.restart) as journal:
        error_count = _answer(journal, models, arguments.address)
        batch.write_output(journal)
        print(f"{batch.output} has {journal.index.count('records'):,} rows, of which {error_count:,} have errors.")


def _answer(journal: Journal, models: Mapping[str, ModelArgs], address: str | None) -> int:
    """Returns how many of the records are errors."""
    try:
        run_job(journal, models, address)
    except KeyboardInterrupt:
        print("nemoserve: stopped. The same command goes on from here.", file=sys.stderr)
        raise
    return journal.finish()
