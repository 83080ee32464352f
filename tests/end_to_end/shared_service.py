"""One service for all the tests of a module, though one of them stops it."""

import pytest

from tests.support.ray_cluster import Terminal


class StoppableService(Terminal):
    """A `Terminal` that remembers whether a test has pressed Ctrl-C."""

    was_interrupted = False

    def interrupt(self):
        self.was_interrupted = True
        return super().interrupt()


class SharedService:
    """Starts the service for the first test that needs it, and again for the next one after a test has stopped it.

    A start takes a minute or more, so a test that stops the service comes last in its file, where it costs no start.
    `start` returns a `StoppableService` that is ready. One that dies by itself is not replaced, so its tests fail.
    """

    def __init__(self, start):
        self._start = start
        self._service = None
        self._start_failed = False

    def running(self):
        if self._start_failed:
            pytest.fail("The service did not start. The first test that needed it shows why.")
        if self._service is None or self._service.was_interrupted:
            try:
                self._service = self._start()
            except BaseException:
                self._start_failed = True
                raise
        return self._service

    def close(self):
        if self._service is not None:
            self._service.interrupt()
