"""`nemoserve selftest`: serve a small generated model on this hardware, and report each step of the test."""

import io
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from nemoserve.errors import NemoserveError
from nemoserve_ray.selftest import scratch
from nemoserve_ray.selftest.report import Report


def run(arguments: Namespace) -> None:
    address = arguments.address or os.environ.get("RAY_ADDRESS") or "local"
    folder = scratch.new_path()
    os.environ.update(scratch.driver_environment(folder, local=address == "local"))
    from nemoserve_ray.selftest.run import run_selftest  # Ray reads its environment as it is imported.

    report = Report(sys.stderr if arguments.json else sys.stdout)
    with redirect_stdout(io.StringIO()):  # Ray would report there the replica that is killed on purpose.
        tp, pp = arguments.tensor_parallel_size, arguments.pipeline_parallel_size
        run_selftest(tp, pp, address, folder, report, prefill=arguments.prefill)
    print(report.as_json() if arguments.json else report.summary())
    if report.failed:
        raise NemoserveError(f"The self-test failed: {', '.join(report.failed)}.")
