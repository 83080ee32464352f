"""How the self-test goes on after a failure or a signal, and what it says before any Ray runs."""

import io
import json
import signal
import subprocess
import sys

import pytest

from nemoserve_ray.selftest.report import Report
from nemoserve_ray.selftest.steps import CheckFailedError, Steps
from tests.support.ray_cluster import free_port


@pytest.fixture
def report():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield Report(io.StringIO())
    for number, handler in handlers.items():
        signal.signal(number, handler)


def results(report):
    return {outcome.name: outcome.result for outcome in report.outcomes}


@pytest.mark.parametrize("error", [CheckFailedError("wrong"), KeyError("unforeseen")])
def test_a_failure_hides_only_the_checks_that_need_it(report, error):
    def fail():
        raise error

    steps = Steps(report)
    steps.run("start", fail)
    steps.run("tokens", str, needs="start")
    steps.run("batch", str)
    assert results(report) == {"start": "failed", "tokens": "skipped", "batch": "passed"}


def test_a_signal_ends_the_checks_and_a_second_does_not_end_the_cleaning(report):
    def signalled():
        signal.raise_signal(signal.SIGTERM)
        return "it went on"

    steps = Steps(report)
    steps.run("start", signalled)
    steps.run("batch", str)
    steps.clean_up(signalled)
    assert results(report) == {"start": "failed", "batch": "skipped", "cleanup": "passed"}


def test_a_check_that_runs_out_of_time_does_not_end_the_others(report):
    steps = Steps(report)
    steps.run("start", lambda: signal.raise_signal(signal.SIGALRM))
    steps.run("batch", str)
    assert results(report) == {"start": "failed", "batch": "passed"}
    assert "did not answer" in report.outcomes[0].detail


def selftest(*words):
    return subprocess.run([sys.executable, "-m", "nemoserve", "selftest", *words], capture_output=True, text=True)


def test_a_layout_that_the_model_cannot_take_is_refused():
    result = selftest("--tensor-parallel-size", "3")
    assert result.returncode == 1
    assert "must be one of 1, 2, 4, 8, 16, not 3" in result.stderr


def test_a_cluster_that_does_not_answer_is_a_failed_check_in_the_json():
    result = selftest("--address", f"127.0.0.1:{free_port()}", "--json")
    document = json.loads(result.stdout)
    assert result.returncode == 1
    assert document["passed"] is False
    assert [check["name"] for check in document["checks"] if check["result"] == "failed"] == ["ray"]
    assert document["versions"]["Ray"] == "2.61.0"
