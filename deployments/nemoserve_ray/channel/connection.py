"""Messages over one socket. Those of one turn of the event loop, such as an engine's step, go in one write."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

import msgpack

from nemoserve_ray.channel.messages import Fields

READ_BYTES = 2**18
HANDSHAKE_TIMEOUT_S = 10

_ANY_TEXT = "surrogatepass"  # A path may hold bytes that are not UTF-8.
_LARGE_MESSAGE_BYTES = 2**20
# The kernel ends a connection whose other node has been gone for 30 s, whether or not there is anything to send.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reads = 0
        self._reader = reader
        self._transport = writer.transport
        self._writer = writer  # It would close the transport if it were collected.
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes] = []
        tcp = writer.get_extra_info("socket")
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):  # Only Linux has them all.
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, *message: object) -> None:
        """It never waits. What can pile up is bounded by the calls that are open, and by the window of each."""
        packed = msgpack.Packer(unicode_errors=_ANY_TEXT, buf_size=1024).pack(message)
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(packed)

    async def receive(self, handle: Callable[[Fields], None]) -> None:
        """Give each message to `handle`, until the connection ends."""
        unpacker, fed_bytes, end_of_last_message = _new_unpacker(), 0, 0
        has_grown = False
        with suppress(OSError):
            while data := await self._reader.read(READ_BYTES):
                self.reads += 1
                unpacker.feed(data)
                fed_bytes += len(data)
                for message in unpacker:
                    end_of_last_message = unpacker.tell()
                    handle(message)
                has_grown |= fed_bytes - end_of_last_message > _LARGE_MESSAGE_BYTES
                if has_grown and fed_bytes == end_of_last_message:  # An unpacker never gives its memory back.
                    unpacker, fed_bytes, end_of_last_message = _new_unpacker(), 0, 0
                    has_grown = False

    def close(self) -> None:
        self._transport.abort()

    def _flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
        self._unsent.clear()


def _new_unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(read_size=2**16, max_buffer_size=0, unicode_errors=_ANY_TEXT)  # 0 means 2 GB.


def tls_context(purpose: ssl.Purpose) -> ssl.SSLContext | None:
    """On a cluster whose Ray speaks TLS, so do the channels, with the same certificates."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.create_default_context(purpose, cafile=os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.verify_mode = ssl.CERT_REQUIRED
    return context
