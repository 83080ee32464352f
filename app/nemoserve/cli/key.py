"""`nemoserve key`: make an API key, and print its entry for the keys file."""

import secrets
from argparse import Namespace

import yaml

from nemoserve.config import KEYS_FILE, parse
from nemoserve.keys import KeyRights, digest_of_key


def run(arguments: Namespace) -> None:
    name = parse(KeyRights, {"name": arguments.name}, "").name
    key = f"sk-{secrets.token_urlsafe(32)}"
    print(f"The key, which is not shown again:\n\n{key}\n\nIts entry, for the file that {KEYS_FILE} names:\n")
    print(yaml.safe_dump({"keys": [{"name": name, "sha256": digest_of_key(key.encode())}]}, allow_unicode=True), end="")
