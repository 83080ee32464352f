"""Find the files that lie beside a checkpoint, also with credentials that may read a folder but not list it."""

import posixpath
from collections.abc import Collection
from contextlib import suppress

from nemoserve.storage import hub
from nemoserve.storage.blobs import Tree
from nemoserve.storage.faults import AccessRefusedError
from nemoserve.storage.store import Store

_USUAL_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)


def tokenizer_files_near(store: Store, folder: str) -> Tree:
    """The files that may hold the tokenizer of a single-file checkpoint in `folder`."""
    files = _tokenizer_files_in(store, folder)
    if posixpath.basename(folder) == "nemo":  # Some repositories have the .nemo file there, and the tokenizer above.
        return _tokenizer_files_in(store, posixpath.dirname(folder)) | files
    return files


def _tokenizer_files_in(store: Store, folder: str) -> Tree:
    try:
        listing = store.listing(folder)
    except AccessRefusedError:  # Credentials may allow reading objects, and yet not listing them.
        return readable_files(store, folder, _USUAL_TOKENIZER_FILES)
    if unreadable := hub.tokenizer_file_names(listing.faults):
        raise listing.faults[unreadable[0]]
    return tokenizer_files_among(listing.files)


def tokenizer_files_among(tree: Tree) -> Tree:
    return {name: tree[name] for name in hub.tokenizer_file_names(tree)}


def readable_files(store: Store, folder: str, names: Collection[str]) -> Tree:
    """Those of `names` that can be read in `folder`, found without listing it."""
    files = {}
    for name in names:
        # To credentials that may not list, S3 answers for an absent object as it does for a forbidden one.
        with suppress(AccessRefusedError):
            if blob := store.file(f"{folder}/{name}"):
                files[name] = blob
    return files
