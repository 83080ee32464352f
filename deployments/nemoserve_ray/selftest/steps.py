"""Run the checks one after another, so that no failure, hang or signal keeps the run from cleaning up and reporting."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator

from nemoserve.errors import NemoserveError
from nemoserve_ray.selftest.report import Outcome, Report, Result

START_LIMIT_S = 900  # For a node to join, and again for an engine to start.
ANSWER_LIMIT_S = 300  # A first answer may have to wait for kernels to compile.

_STEP_LIMIT_S = 2 * START_LIMIT_S + ANSWER_LIMIT_S  # For Ray's calls that take no timeout. Our waits end sooner.
_CLEANUP_LIMIT_S = 300
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_S = 0.2


class CheckFailedError(NemoserveError):
    """Serving did not do what it must."""


def attempts(limit_s: float) -> Iterator[None]:
    """For a loop that polls. It ends when the time is up."""
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_S)


class Steps:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._stopped = False
        self._timed_out = False

    def run(self, name: str, check: Callable[[], str], needs: str | None = None) -> None:
        """`check` returns what it saw, or raises."""
        if self._stopped:
            self.skip(name, "the run was stopped")
        elif needs and not self._report.has_passed(needs):
            self.skip(name, f"it needs `{needs}`")
        else:
            for number in _STOP_SIGNALS:  # Each time, because `ray.init` takes SIGTERM for itself.
                signal.signal(number, self._stop)
            self._timed(name, check, _STEP_LIMIT_S)

    def skip(self, name: str, reason: str) -> None:
        self._report.add(Outcome(name, "skipped", 0, reason))

    def clean_up(self, remove: Callable[[], str]) -> None:
        _ignore_stop_signals()
        self._timed("cleanup", remove, _CLEANUP_LIMIT_S)

    def _timed(self, name: str, check: Callable[[], str], limit_s: int) -> None:
        started_at = time.monotonic()
        result: Result = "failed"
        self._timed_out = False
        signal.signal(signal.SIGALRM, self._time_out)
        signal.alarm(limit_s)
        try:
            detail = check()
            result = "passed"
        except NemoserveError as error:
            detail = str(getattr(error, "cause", error))  # Ray wraps the error of a task in its traceback.
        except (KeyboardInterrupt, SystemExit):
            self._stopped |= not self._timed_out
            detail = "The run was stopped." if self._stopped else f"Ray did not answer within {limit_s} s."
        except Exception as error:
            detail = f"{type(error).__name__}: {error}\n{traceback.format_exc().rstrip()}"
        finally:
            signal.alarm(0)
        self._report.add(Outcome(name, result, round(time.monotonic() - started_at, 1), detail))

    def _stop(self, *_: object) -> None:
        _ignore_stop_signals()
        self._stopped = True
        raise KeyboardInterrupt

    def _time_out(self, *_: object) -> None:
        self._timed_out = True
        raise KeyboardInterrupt  # The one exception that Ray lets out of a blocking call.


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
