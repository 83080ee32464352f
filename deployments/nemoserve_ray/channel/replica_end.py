"""The replica's end of its channels: it listens for ingresses, runs their calls, and sends the answers back."""

import asyncio
import hmac
import itertools
import logging
import secrets
import ssl
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

from nemoserve.background import keep_running
from nemoserve.errors import NemoserveError, ReplicaLostError
from nemoserve.protocol.calls import Call, Frame
from nemoserve.protocol.prefill import Prompt, current_ingress
from nemoserve_ray.channel import messages
from nemoserve_ray.channel.connection import HANDSHAKE_TIMEOUT_S, READ_BYTES, Connection, tls_context
from nemoserve_ray.channel.messages import WINDOW_BYTES, ChannelAddress, Fields
from nemoserve_ray.channel.resizable_semaphore import ResizableSemaphore

_SECRET_BYTES = 32
_HEARTBEAT_S = 1
_HANG_UP_WAIT_S = 5

logger = logging.getLogger("ray.serve")


class _RunningCall:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.credit_bytes = WINDOW_BYTES
        self.got_credit = asyncio.Event()


class _Ingress:
    """One ingress that is connected, with its calls and the questions that it has been asked, by their numbers."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.is_connected = True
        self.calls: dict[int, _RunningCall] = {}
        self.questions: dict[int, asyncio.Future[bytes | None]] = {}
        self.question_numbers = itertools.count()
        self.told_load: tuple[int, int] | None = None


class _Question:
    def __init__(self, ingress: _Ingress, call_number: int, prompt: Prompt) -> None:
        self._ingress = ingress
        self._number = next(ingress.question_numbers)
        self._reply: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        ingress.questions[self._number] = self._reply
        ingress.connection.send(messages.QUESTION, self._number, call_number, prompt)

    async def reply(self) -> bytes | None:
        return await self._reply

    def close(self, moved_tokens: int) -> None:
        del self._ingress.questions[self._number]
        self._ingress.connection.send(messages.QUESTION_CLOSED, self._number, moved_tokens)


class _IngressOfCall(NamedTuple):
    ingress: _Ingress
    call_number: int

    @property
    def is_connected(self) -> bool:
        return self.ingress.is_connected

    def ask(self, prompt: Prompt) -> _Question:
        return _Question(self.ingress, self.call_number, prompt)


class ChannelServer:
    """It runs `capacity` calls at once.

    An ingress sends a call only when it knows of room. Several may send at the same moment, and then a call waits here.
    """

    def __init__(self, answer: Callable[[Call], AsyncGenerator[Frame, None]], capacity: int) -> None:
        self._answer = answer
        self._capacity = capacity
        self._places = ResizableSemaphore()
        self._places.resize(capacity)
        self._ingresses: set[_Ingress] = set()
        self._open_calls = 0
        self._something_ended = asyncio.Event()

    async def start(self, host: str) -> None:
        """Listen on any free port. `address` then says where."""
        tls = tls_context(ssl.Purpose.CLIENT_AUTH)
        self._server = await asyncio.start_server(self._accept, host, 0, limit=READ_BYTES, ssl=tls)
        port = self._server.sockets[0].getsockname()[1]
        password, countersign = secrets.token_bytes(_SECRET_BYTES), secrets.token_bytes(_SECRET_BYTES)
        self.address = ChannelAddress(host, port, password, countersign, self._capacity)
        self._heartbeat = keep_running(self._keep_telling_load, "tells the ingresses the load", logger)

    async def drain(self) -> None:
        """Let the calls finish, and close. An ingress hangs up once it has read the last of its answers."""
        self._server.close()
        await self._until(lambda: not self._open_calls)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(lambda: not self._ingresses), _HANG_UP_WAIT_S)
        await self._until(lambda: not self._open_calls)
        self.close()

    def close(self) -> None:
        self._server.close()
        self._heartbeat.cancel()
        for ingress in self._ingresses:
            ingress.connection.close()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._something_ended.clear()
            await self._something_ended.wait()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if await self._knows_password(reader):
                writer.write(self.address.countersign)
                await self._serve(_Ingress(Connection(reader, writer)))
        finally:
            writer.transport.abort()

    async def _knows_password(self, reader: asyncio.StreamReader) -> bool:
        try:
            password = await asyncio.wait_for(reader.readexactly(_SECRET_BYTES), HANDSHAKE_TIMEOUT_S)
        except (OSError, EOFError):
            return False
        return hmac.compare_digest(password, self.address.password)

    async def _serve(self, ingress: _Ingress) -> None:
        self._ingresses.add(ingress)
        self._tell_load(ingress)
        try:
            await ingress.connection.receive(partial(self._handle, ingress))
        finally:
            ingress.is_connected = False
            self._ingresses.remove(ingress)
            self._something_ended.set()
            for running in ingress.calls.values():
                running.task.cancel()

    def _handle(self, ingress: _Ingress, message: Fields) -> None:
        kind, number = message[:2]
        if kind == messages.CALL:
            self._begin(ingress, number, messages.call_from(message[2]))
        elif kind == messages.REPLY:
            reply = ingress.questions.get(number)
            if reply and not reply.done():
                reply.set_result(message[2])
        elif running := ingress.calls.get(number):  # It may have ended while the message was on its way.
            if kind == messages.CANCEL:
                running.task.cancel()
            else:
                running.credit_bytes += message[2]
                running.got_credit.set()

    def _begin(self, ingress: _Ingress, number: int, call: Call) -> None:
        running = ingress.calls[number] = _RunningCall()
        running.task = asyncio.create_task(self._run(ingress, number, call, running))
        running.task.add_done_callback(lambda _: self._end(ingress, number))
        self._open_calls += 1
        self._tell_load(ingress)

    def _end(self, ingress: _Ingress, number: int) -> None:
        del ingress.calls[number]
        self._open_calls -= 1
        self._something_ended.set()
        self._tell_load(ingress)

    async def _run(self, ingress: _Ingress, number: int, call: Call, running: _RunningCall) -> None:
        connection = ingress.connection
        current_ingress.set(_IngressOfCall(ingress, number))
        if not self._places.try_acquire():
            await self._places.acquire(call.tenant.name if call.tenant else "")
        try:
            async with aclosing(self._answer(call)) as frames:
                async for frame in frames:
                    connection.send(messages.FRAME, number, frame)
                    if frame.last:
                        return
                    running.credit_bytes -= len(frame.body)
                    while running.credit_bytes <= 0:
                        running.got_credit.clear()
                        await running.got_credit.wait()
            raise ReplicaLostError("its answer was cut short")
        except asyncio.CancelledError:
            if running.task.cancelling():
                raise
            # Something that the answer waited for was cancelled, and the ingress still waits.
            connection.send(messages.ERROR, number, messages.error_fields(ReplicaLostError("its answer was cut short")))
        except Exception as error:
            if not isinstance(error, NemoserveError):
                logger.exception("Request %s failed.", call.request_id)
            connection.send(messages.ERROR, number, messages.error_fields(error))
        finally:
            self._places.release()

    def _tell_load(self, ingress: _Ingress, *, even_if_known: bool = False) -> None:
        load = (self._open_calls - len(ingress.calls), len(self._ingresses))
        if even_if_known or load != ingress.told_load:
            ingress.told_load = load
            ingress.connection.send(messages.LOAD, *load)

    async def _keep_telling_load(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            for ingress in self._ingresses:
                self._tell_load(ingress, even_if_known=bool(ingress.calls))
