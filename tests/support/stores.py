"""Fixtures for places that hold files: an S3 server on loopback, and a disk. Either can be made to fail."""

import errno
import logging
import os
import socket
import threading
import time
from contextlib import contextmanager

import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

S3_MAX_ATTEMPTS = 2  # How often the S3 client is told to try each request.
_S3_ERROR_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
_SHUTDOWN_POLL_S = 0.01
SMALL_SHARD_BYTES = 200_000
CUT = "cut"  # In the place of a status: the connection ends in the middle of the answer.


@contextmanager
def serve_on_loopback(application):
    """Run a WSGI application in a thread, and yield its URL."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_S,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


class Gate:
    """Stands in front of the S3 server, so that a test can make some requests fail.

    A test sets `refuse` to a function that takes a request, and returns the HTTP status to fail it with, or None to let
    it through. `refused` lists the requests that were failed.
    """

    def __init__(self, s3_application):
        self._s3_application = s3_application
        self.refuse = lambda request: None
        self.refused = []

    def __call__(self, environment, start_response):
        request = Request(environment)
        status = self.refuse(request)
        if not status:
            return self._s3_application(environment, start_response)
        self.refused.append(request)
        if status == CUT:
            return self._half_an_answer(environment, start_response)
        code = _S3_ERROR_CODES[status]
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return Response(body, status)(environment, start_response)

    def _half_an_answer(self, environment, start_response):
        body = b"".join(self._s3_application(environment, start_response))
        yield body[: len(body) // 2]
        environment["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    def watch(self):
        """Refuse nothing from now on. Returns a list to which each request is added."""
        seen = []
        self.refuse = seen.append
        return seen


class ClockAhead:
    """Stands in for the module `time`, some seconds ahead of the store's clock."""

    def __init__(self, seconds):
        self.time = lambda: time.time() + seconds
        self.monotonic = lambda: time.monotonic() + seconds


def bucket_contents(s3, folder):
    """The bytes of each object under a folder, by its path from there."""
    keys = s3.find(folder)
    return {key.removeprefix(f"{folder}/"): content for key, content in (s3.cat(keys) if keys else {}).items()}


def writes_among(requests):
    return [request for request in requests if request.method in ("PUT", "POST", "DELETE")]


@pytest.fixture
def small_shards(monkeypatch):
    """A reference checkpoint then converts into several shards."""
    from nemoserve.conversion import shards

    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", SMALL_SHARD_BYTES)


@pytest.fixture
def short_claims(monkeypatch):
    """The claim of a killed writer then lapses at once. A store's clock counts whole seconds."""
    from nemoserve.storage import heartbeat

    monkeypatch.setattr(heartbeat, "CLAIM_INTERVAL_S", 0.25)


def new_gate():
    from moto.server import DomainDispatcherApplication, create_backend_app

    return Gate(DomainDispatcherApplication(create_backend_app))


@contextmanager
def running_s3(gate):
    """Yield a client of an S3 server that has the empty bucket `models`. The environment points nemoserve at it too."""
    import s3fs

    with serve_on_loopback(gate) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_MAX_ATTEMPTS", str(S3_MAX_ATTEMPTS))
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        s3fs.S3FileSystem.clear_instance_cache()
        client = s3fs.S3FileSystem(use_listings_cache=False)
        client.mkdir("models")
        yield client
        gate.refuse = lambda request: None
        client.rm("models", recursive=True)


@pytest.fixture
def s3_gate():
    """The `Gate` in front of the `s3` fixture's server."""
    return new_gate()


@pytest.fixture
def s3(s3_gate):
    with running_s3(s3_gate) as client:
        yield client


@pytest.fixture
def failing_disk(monkeypatch):
    """Within `with failing_disk(folder)`, the disk gives an error for all that is in that folder.

    The calls are patched, because taking permissions away would not stop tests that run as root.
    """

    @contextmanager
    def fail(folder, code=errno.EIO):
        def is_inside(path):
            return path.startswith(f"{folder}/")

        def is_folder_or_inside(path):
            return path == str(folder) or is_inside(path)

        def failing_where(should_fail, real_call):
            def call(path=".", *arguments, **options):
                if should_fail(str(path)):
                    raise OSError(code, os.strerror(code), path)
                return real_call(path, *arguments, **options)

            return call

        with monkeypatch.context() as patched:
            patched.setattr(os, "stat", failing_where(is_inside, os.stat))
            patched.setattr(os, "listdir", failing_where(is_folder_or_inside, os.listdir))
            patched.setattr(os, "scandir", failing_where(is_folder_or_inside, os.scandir))
            yield

    return fail
