"""`nemoserve selftest` on a Ray of its own, with a fault, and with `--prefill`. test_package.py runs it plain."""

import os
import signal

import pytest

from tests.end_to_end.selftest_runs import ALL_PASSED, SABOTAGED, SelftestRun
from tests.support.ray_cluster import BIN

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


def test_with_prefill_blocks_move_and_every_other_check_passes(tmp_path):
    with SelftestRun(tmp_path, [BIN / "nemoserve", "selftest", "--prefill"]) as run:
        run.wait()

        assert run.results == ALL_PASSED | {"prefill": "passed"}, run.printed
        assert run.processes_left == []
        assert run.files_left == []
