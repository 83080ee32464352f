"""As much of S3 as nemoserve and s5cmd use, in memory, with the delay and the limits of a real store.

Each request waits, each connection has a speed, and so may each node's link. A client names its node by
`AWS_SDK_UA_APP_ID`. Unlike moto, it takes hardly any CPU from the client that is measured.
"""

import mmap
import re
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

DELAY_S = 0.03
CONNECTION_BYTES_PER_S = 25e6
_PIECE_BYTES = 2**19
_DATE = "2026-01-01T00:00:00.000Z"


class Pace:
    """Lets bytes pass at one speed, however many threads bring them."""

    def __init__(self, bytes_per_s: float) -> None:
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0
        self._lock = threading.Lock()

    def passed_at(self, size: int) -> float:
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + size / self._bytes_per_s
            return self._free_at


class StoredObject:
    def __init__(self, parts: list[memoryview]) -> None:
        self._parts = parts
        self.size = sum(map(len, parts))
        self.etag = f'"{uuid.uuid4().hex}-1"'

    def pieces(self, start: int, end: int) -> Iterator[memoryview]:
        for part in self._parts:
            for offset in range(max(start, 0), min(end, len(part)), _PIECE_BYTES):
                yield part[offset : min(offset + _PIECE_BYTES, end)]
            start, end = start - len(part), end - len(part)


class SlowStore(ThreadingHTTPServer):
    """It has one bucket, of any name."""

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects: dict[str, StoredObject] = {}
        self.uploads: dict[str, dict[int, memoryview]] = defaultdict(dict)
        self.bytes_read = 0
        self.limit_links(float("inf"))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def limit_links(self, bytes_per_s: float) -> None:
        """Give each node's link this speed, in each direction."""
        self.links: dict[tuple[str, str], Pace] = defaultdict(lambda: Pace(bytes_per_s))

    def add_folder(self, folder: Path, prefix: str) -> None:
        for path in folder.rglob("*"):
            if path.is_file():
                with open(path, "rb") as file:
                    content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
                self.objects[f"{prefix}/{path.relative_to(folder)}"] = StoredObject([content])

    def remove_folder(self, prefix: str) -> None:
        self.objects = {key: stored for key, stored in self.objects.items() if not key.startswith(f"{prefix}/")}


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SlowStore

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        address = urlsplit(self.path)
        self._key = unquote(address.path).lstrip("/").partition("/")[2]
        self._query = dict(parse_qsl(address.query, keep_blank_values=True))
        self._pace = Pace(CONNECTION_BYTES_PER_S)
        time.sleep(DELAY_S)
        return True

    def do_GET(self) -> None:
        if not self._key:
            self._answer(_tag("Result", "" if "uploads" in self._query else self._listing()))
        elif stored := self.server.objects.get(self._key):
            self._send_object(stored)
        else:
            self._answer(_tag("Error", _tag("Code", "NoSuchKey")), 404)

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_PUT(self) -> None:
        content = self._receive()
        if "uploadId" in self._query:
            self.server.uploads[self._query["uploadId"]][int(self._query["partNumber"])] = content
        else:
            self.server.objects[self._key] = StoredObject([content])
        self._answer("")

    def do_POST(self) -> None:
        self._receive()
        if "uploadId" in self._query:
            parts = self.server.uploads.pop(self._query["uploadId"])
            self.server.objects[self._key] = StoredObject([parts[number] for number in sorted(parts)])
        self._answer(_tag("Result", _tag("UploadId", uuid.uuid4().hex)))

    def do_DELETE(self) -> None:
        self.server.objects.pop(self._key, None)
        self._answer("", 204)

    def log_message(self, *_: object) -> None:
        pass

    def _listing(self) -> str:
        prefix = self._query.get("prefix", "")
        entries = {}
        for key, stored in sorted(self.server.objects.copy().items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and self._query.get("delimiter"):
                entries[f"{name}/"] = _tag("CommonPrefixes", _tag("Prefix", escape(f"{prefix}{name}/")))
            elif key.startswith(prefix):
                facts = {"Key": key, "Size": str(stored.size), "ETag": stored.etag, "LastModified": _DATE}
                entries[key] = _tag("Contents", "".join(_tag(fact, escape(text)) for fact, text in facts.items()))
        return _tag("KeyCount", str(len(entries))) + "".join(entries.values())

    def _send_object(self, stored: StoredObject) -> None:
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), min(int(asked[2]) + 1, stored.size)) if asked else (0, stored.size)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{stored.size}")
        self.send_header("Last-Modified", formatdate(0, usegmt=True))
        self._end_headers(end - start, stored.etag)
        if self.command == "GET":
            self.server.bytes_read += end - start
            for piece in stored.pieces(start, end):
                passed_at = self._passed_at(len(piece), "down")
                self.wfile.write(piece[:-1])
                time.sleep(max(0, passed_at - time.monotonic()))
                self.wfile.write(piece[-1:])

    def _receive(self) -> memoryview:
        content = memoryview(bytearray(int(self.headers.get("Content-Length", 0))))
        for start in range(0, len(content), _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            passed_at = self._passed_at(len(piece), "up")
            self.rfile.readinto(piece)
            time.sleep(max(0, passed_at - time.monotonic()))
        return content

    def _passed_at(self, size: int, direction: str) -> float:
        node = re.search(r"app/(\w+)", self.headers.get("User-Agent", ""))
        link = self.server.links[node[1] if node else "", direction]
        return max(self._pace.passed_at(size), link.passed_at(size))

    def _answer(self, text: str, status: int = 200) -> None:
        self.send_response(status)
        self._end_headers(len(text.encode()), '"etag-1"')
        if text and self.command != "HEAD":
            self.wfile.write(text.encode())

    def _end_headers(self, length: int, etag: str) -> None:
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", etag)
        self.end_headers()


def _tag(name: str, content: str) -> str:
    return f"<{name}>{content}</{name}>"
