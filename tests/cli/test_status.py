"""`nemoserve status`, on what a service may answer."""

import io
import json
import urllib.request

import pytest

from tests.support.references import run_cli


@pytest.mark.parametrize("stale", [True, False])
def test_a_warning_is_printed_only_if_the_status_is_out_of_date(capsys, monkeypatch, stale):
    status = {"models": {}, "stale": stale, "age_s": 42.2}
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_, **__: io.StringIO(json.dumps(status)))
    _, printed = run_cli(capsys, "status")
    assert ("as it was 42 s ago" in printed) == stale
