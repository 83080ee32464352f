"""`nemoserve selftest` on a Ray of its own, with a fault put in. test_package.py runs it there with none."""

import os
import signal

import pytest

from tests.end_to_end.selftest_runs import SABOTAGED, SelftestRun

pytestmark = pytest.mark.slow


def test_broken_weights_fail_and_ctrl_c_leaves_nothing_behind(tmp_path):
    with SelftestRun(tmp_path, [*SABOTAGED, "weights", "selftest"]) as run:
        run.wait(until=lambda: "triton" in run.results)
        os.killpg(run.process.pid, signal.SIGINT)
        run.wait()

        assert run.results["start"] == "passed"
        assert run.results["tokens"] == "FAILED"
        assert "Rounding explains" in run.stdout
        assert run.results["batch"] == "skipped"
        assert run.results["cleanup"] == "passed"
        assert run.exit_status == 1
        assert run.processes_left == []
        assert run.files_left == []
