"""The keys of the keys file, as it was when it was last sound."""

import os

import ray

from nemoserve.config import KEYS_FILE
from nemoserve.errors import ConfigError
from nemoserve.keys import KeyRights, parse_keys, read_keys_bytes
from nemoserve_ray import ray_internals


class KeyRing:
    """Its owner calls `reload` now and then. That reads a file, and so belongs in a thread."""

    def __init__(self) -> None:
        self.path = os.environ.get(KEYS_FILE, "").strip()
        self.rights: dict[str, KeyRights] | None = None  # By the key's digest. None until a sound file has been read.
        self.error: str | None = None  # What is wrong with the file as it is now.
        self.is_missing = False
        self._content: bytes | None = None
        self.reload()
        if self.error and ray.is_initialized():
            self._take_what_others_read()

    def reload(self) -> None:
        if not self.path:
            return
        try:
            content = self._read()
            if content != self._content:
                self._content = content
                self.rights = parse_keys(content, self.path)
                self.error = None
                self._leave_for_others(self.rights)
        except ConfigError as error:
            self.error = str(error)

    def _read(self) -> bytes:
        last_content, self._content = self._content, None  # So that a file that comes back as it was is read afresh.
        content = read_keys_bytes(self.path)
        self.is_missing = content is None
        if content is None:
            raise ConfigError(f"The keys file {self.path}, which {KEYS_FILE} names, does not exist.")
        self._content = last_content
        return content

    def _leave_for_others(self, rights: dict[str, KeyRights]) -> None:
        """An ingress replica that starts during a broken edit must know the old keys too. These are only digests."""
        if ray.is_initialized():
            note = {"keys": {digest: key.model_dump() for digest, key in rights.items()}}
            ray_internals.write_note(f"keys/{self.path}", note)

    def _take_what_others_read(self) -> None:
        if note := ray_internals.read_note(f"keys/{self.path}"):
            self.rights = {digest: KeyRights(**fields) for digest, fields in note["keys"].items()}
