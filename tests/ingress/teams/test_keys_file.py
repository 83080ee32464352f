"""Reading the keys file, as people save it and as it changes."""

import hashlib
import re

import pytest

from nemoserve.config import API_KEYS, IngressArgs
from nemoserve.errors import ConfigError
from nemoserve.keys import parse_keys
from nemoserve_ray.ingress.access import Access, warnings_at_start
from nemoserve_ray.ingress.http_app import http_app
from tests.ingress.helpers import client_of_app
from tests.support.references import run_cli

CLEAN = "keys:\n  - name: search\n    key: 007\n    models: [llama]\n    admin: true\n    max_concurrent: 2\n"
SECRET = "sk-do-not-print"


def name_of(access, key):
    caller = access.caller({"authorization": f"Bearer {key}"})
    return caller and caller.name


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("true", "True").replace("007", "'007'  # rotated").encode(),
        CLEAN.replace("key: 007", f"sha256: {hashlib.sha256(b'007').hexdigest().upper()}").encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_keys(saved):
    (digest, rights), *others = parse_keys(saved, "keys.yaml").items()
    assert (digest, others) == (hashlib.sha256(b"007").hexdigest(), [])
    assert (rights.name, rights.models, rights.admin, rights.max_concurrent) == ("search", ("llama",), True, 2)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (f"[{SECRET}]", "must have a `name`"),
        (f"[{{name: a, key: {SECRET}", "near line"),
        (f"[{{name: a, key: [{SECRET}]}}]", r"keys\[0\].key"),
        (f"[{{name: a, sha256: {SECRET}}}]", "64 hexadecimal"),
        (f"[{{name: a, key: {SECRET} x}}]", "no spaces"),
        (f"[{{name: a, key: {SECRET}, model: [x]}}]", "Did you mean 'models'"),
        (f"[{{name: a, key: {SECRET}, models: }}]", "`models` is blank"),
        (f"[{{name: a, key: {SECRET}, models: [x], models: [y]}}]", "repeated"),
        (f"[{{name: a, key: {SECRET}}}, {{name: b, key: {SECRET}}}]", "a and b have the same key"),
        ("[{name: a, key: x}, {name: a, key: y, admin: true}]", "differ only in their key"),
        ("[{name: 'a:b', key: x}]", "no `:`"),
        (f"\n\t- key: {SECRET}", "Line 2 is indented with a tab"),
        ("[{name: a}]", "either `key` or `sha256`"),
        ("", "keys: it must be a valid list"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_repeated(entries, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        parse_keys(f"keys: {entries}".encode(), "keys.yaml")
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), lambda path: path.unlink()])
async def test_an_edit_arrives_and_a_broken_one_keeps_the_old_keys_and_says_so(write_keys, damage):
    write_keys(first={})
    access = Access()
    path = write_keys(second={})
    access.key_ring.reload()
    assert (name_of(access, "sk-first"), name_of(access, "sk-second")) == (None, "second")
    damage(path)
    access.key_ring.reload()
    status = await client_of_app(http_app({}, access=access)).get("/status", headers={"x-api-key": "sk-second"})
    assert re.search("keys.yaml.*earlier keys stay", status.json()["keys_error"])
    write_keys(second={})
    access.key_ring.reload()
    assert access.keys_error is None


def test_the_variable_works_beside_the_file_and_without_it(write_keys, monkeypatch):
    monkeypatch.setenv(API_KEYS, "plain")
    assert warnings_at_start(IngressArgs(), "0.0.0.0") == []
    write_keys(named={})
    assert [name_of(Access(), key) for key in ("plain", "sk-named", "other")] == ["(api-key)", "named", None]


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_misspelt_path_does_not_open_the_service(write_keys, host):
    assert name_of(Access(), "any") is None
    with pytest.raises(ConfigError, match="does not exist"):
        warnings_at_start(IngressArgs(), host)


def test_the_key_command_prints_a_key_and_an_entry_that_accepts_it(write_keys, capsys):
    status, printed = run_cli(capsys, "key", "recherché")
    (key,) = re.findall(r"sk-\S{40,}", printed)
    write_keys().write_text(printed[printed.index("keys:") :])
    assert (status, name_of(Access(), key)) == (0, "recherché")
