import errno
import os
import threading
from contextlib import contextmanager

import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

_S3_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}


@contextmanager
def serving(application):
    """A WSGI application on loopback. Gives its URL."""
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


class Gate:
    """Stands before S3. `refuse` takes a request, and gives the status to fail it with, or nothing."""

    def __init__(self, store):
        self._store = store
        self.refuse = lambda request: None
        self.refused = []

    def __call__(self, environment, start_response):
        request = Request(environment)
        if not (status := self.refuse(request)):
            return self._store(environment, start_response)
        self.refused.append(request)
        body = f"<Error><Code>{_S3_CODES[status]}</Code><Message>{_S3_CODES[status]}</Message></Error>"
        return Response(body, status)(environment, start_response)


@pytest.fixture
def gate():
    from moto.server import DomainDispatcherApplication, create_backend_app

    return Gate(DomainDispatcherApplication(create_backend_app))


@pytest.fixture
def s3(gate, monkeypatch):
    import s3fs

    with serving(gate) as url:
        environment = {"ENDPOINT_URL": url, "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "2"}
        for name, value in (environment | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        store = s3fs.S3FileSystem(use_listings_cache=False)
        store.mkdir("models")
        yield store
        gate.refuse = lambda request: None
        store.rm("models", recursive=True)


@pytest.fixture
def failing(monkeypatch):
    """Within `failing(path)` the disk gives an error for all below that path. Permissions would not stop root."""

    @contextmanager
    def fail(path, code=errno.EIO):
        def guarded(call, reaches):
            def guard(target=".", *arguments, **options):
                if reaches(str(target)):
                    raise OSError(code, os.strerror(code), target)
                return call(target, *arguments, **options)

            return guard

        with monkeypatch.context() as patched:
            patched.setattr(os, "stat", guarded(os.stat, lambda target: target.startswith(f"{path}/")))
            for name in ("listdir", "scandir"):
                patched.setattr(os, name, guarded(getattr(os, name), lambda each: f"{each}/".startswith(f"{path}/")))
            yield

    return fail
