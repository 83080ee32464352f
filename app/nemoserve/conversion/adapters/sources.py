"""Where a model's adapters come from: the names in its config, and whatever lies in its `adapter_dir`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nemoserve.checkpoint import hub
from nemoserve.checkpoint.blobs import Blob, Tree
from nemoserve.checkpoint.locations import MAX_DEPTH, Located, choose, locate, stamps, store_of
from nemoserve.conversion.manifest import digest_of

_ARCHIVE = re.compile(r"(.+?)\.(nemo|tar|tar\.gz|tgz)", re.IGNORECASE)
_NOT_AN_ADAPTER = re.compile(r"\..*|lost\+found|__MACOSX|.*\.(part|partial|tmp)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    location: str
    content: Tree | Blob | None  # None for one on the Hub, and for a path that does not exist.
    configured: bool

    @property
    def stamp(self) -> str:
        return digest_of([self.location, stamps(self.content or {})])

    def locate(self) -> Located:
        if isinstance(self.content, Blob):
            return Located(self.location, self.content)
        return locate(self.location) if self.configured or self.content is None else choose(self.location, self.content)


def list_sources(configured: Mapping[str, str], folder: str | None) -> dict[str, list[Source]]:
    """Every source that claims each name. It looks at sizes and dates only."""
    claims = defaultdict(list)
    for name, location in configured.items():
        content: Tree | Blob | None = None
        if not hub.parse_hub_path(location):
            store, location = store_of(location)
            content = store.file(location) or store.tree(location, MAX_DEPTH) or None
        claims[name].append(Source(location, content, configured=True))
    if folder is not None:
        store, root = store_of(folder)
        subfolders: dict[str, Tree] = defaultdict(dict)
        for path, blob in store.tree(root, MAX_DEPTH + 1).items():
            top, _, inside = path.partition("/")
            if _NOT_AN_ADAPTER.fullmatch(top) or not top.isprintable():
                continue
            if inside:
                subfolders[top][inside] = blob
            elif match := _ARCHIVE.fullmatch(top):
                claims[match[1]].append(Source(f"{root}/{top}", blob, configured=False))
        for name, tree in subfolders.items():
            claims[name].append(Source(f"{root}/{name}", tree, configured=False))
    return dict(claims)


def conflict_message(name: str, sources: list[Source]) -> str:
    places = " and ".join(sorted(source.location for source in sources))
    return f"The name {name!r} is claimed by {places}. Rename or remove all but one."
