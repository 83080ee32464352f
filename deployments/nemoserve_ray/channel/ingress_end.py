"""The ingress's end of the channel to one replica: it sends calls, and sorts what comes back into their answers."""

import asyncio
import hmac
import itertools
import math
import ssl
from collections.abc import Callable

from nemoserve.errors import ReplicaLostError
from nemoserve.protocol.calls import Call, Frame, joined
from nemoserve.protocol.prefill import Prompt
from nemoserve_ray.channel import messages
from nemoserve_ray.channel.connection import HANDSHAKE_TIMEOUT_S, READ_BYTES, Connection, tls_context
from nemoserve_ray.channel.messages import WINDOW_BYTES, ChannelAddress, Fields


class AskedQuestion:
    """A decoder asks whether a prefiller will compute a prompt. It waits for one `reply`."""

    def __init__(self, connection: Connection, number: int, prompt: Prompt) -> None:
        self.prompt = prompt
        # The tokens that were moved, or None if the connection was lost before the decoder had closed the question.
        self.ended: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._connection = connection
        self._number = number

    def reply(self, location: bytes | None) -> None:
        self._connection.send(messages.REPLY, self._number, location)


class Answer:
    """The answer to one call. Whoever gets it must close it."""

    def __init__(self, channel: "Channel", number: int) -> None:
        self.replica = ""
        self.on_question: Callable[[AskedQuestion], None] = lambda question: question.reply(None)
        self._channel = channel
        self._number = number
        self._loop = asyncio.get_running_loop()
        self._frames: list[Frame] = []
        self._error: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._taken_bytes = 0  # Those that the replica has not been told of.

    async def next_frame(self) -> Frame:
        """All that has come since the last one, so that an ingress that falls behind has less to do."""
        if self._taken_bytes >= WINDOW_BYTES // 2:
            self._channel.connection.send(messages.CREDIT, self._number, self._taken_bytes)
            self._taken_bytes = 0
        while not self._frames:
            if self._error:
                raise self._error
            self._arrival = self._loop.create_future()
            await self._arrival
        frame = self._frames.pop() if len(self._frames) == 1 else joined(self._frames)
        self._frames.clear()
        self._taken_bytes += len(frame.body)
        return frame

    def close(self) -> None:
        """If the answer has not ended, the replica aborts it."""
        self._error = None  # Its traceback would keep this object until the next garbage collection.
        self._channel.cancel(self._number)

    def add(self, frame: Frame) -> None:
        self._frames.append(frame)
        self._wake_reader()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class Channel:
    """Make one with `open_channel`, and keep `run` running. `on_change` is called when its load has changed."""

    def __init__(self, connection: Connection, capacity: int, on_change: Callable[[], None]) -> None:
        self.connection = connection
        self._capacity = capacity
        self._on_change = on_change
        self._numbers = itertools.count()
        self._answers: dict[int, Answer] = {}
        self._questions: dict[int, AskedQuestion] = {}
        self._calls_of_others = 0
        self._own_share = capacity

    @property
    def open_calls(self) -> int:
        return len(self._answers)

    @property
    def load(self) -> int:
        """How many calls the replica holds for all ingresses, as far as this one knows."""
        return len(self._answers) + self._calls_of_others

    @property
    def has_free_place(self) -> bool:
        return self.load < self._capacity

    @property
    def takes_a_call(self) -> bool:
        """Each ingress may send its share even to a full replica, or those that filled it would keep it for ever."""
        return self.has_free_place or len(self._answers) < self._own_share

    def call(self, call: Call) -> Answer:
        number = next(self._numbers)
        self.connection.send(messages.CALL, number, call)
        answer = self._answers[number] = Answer(self, number)
        return answer

    def cancel(self, number: int) -> None:
        if self._answers.pop(number, None):
            self.connection.send(messages.CANCEL, number)
            self._on_change()

    async def run(self) -> None:
        """It returns when the connection ends, and every open answer then raises `ReplicaLostError`."""
        try:
            await self.connection.receive(self._handle)
        finally:
            self.connection.close()
            for answer in self._answers.values():
                answer.fail(ReplicaLostError("its connection ended"))
            self._answers.clear()
            for question in self._questions.values():
                question.ended.set_result(None)

    def _handle(self, message: Fields) -> None:
        kind = message[0]
        if kind in (messages.FRAME, messages.ERROR):
            self._add_to_answer(*message)
        elif kind == messages.LOAD:
            _, self._calls_of_others, ingresses = message
            self._own_share = math.ceil(self._capacity / ingresses)
            self._on_change()
        elif kind == messages.QUESTION:
            _, number, call_number, prompt = message
            question = self._questions[number] = AskedQuestion(self.connection, number, Prompt(*prompt))
            if answer := self._answers.get(call_number):
                answer.on_question(question)
        else:
            _, number, moved_tokens = message
            self._questions.pop(number).ended.set_result(moved_tokens)

    def _add_to_answer(self, kind: int, number: int, fields: Fields) -> None:
        answer = self._answers.get(number)
        if answer is None:  # It was cancelled while this was on its way.
            return
        if kind == messages.FRAME:
            frame = messages.frame_from(fields)
            answer.add(frame)
            if not frame.last:
                return
        else:
            answer.fail(messages.error_from(fields))
        del self._answers[number]
        self._on_change()


async def open_channel(address: ChannelAddress, on_change: Callable[[], None] = lambda: None) -> Channel:
    """Raises `OSError` unless the replica with this address answers."""
    tls = tls_context(ssl.Purpose.SERVER_AUTH)
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(address.host, address.port, limit=READ_BYTES, ssl=tls)
        try:
            writer.write(address.password)
            await _require_countersign(reader, address.countersign)
        except BaseException:
            writer.transport.abort()
            raise
    return Channel(Connection(reader, writer), address.capacity, on_change)


async def _require_countersign(reader: asyncio.StreamReader, expected: bytes) -> None:
    try:
        countersign = await reader.readexactly(len(expected))
    except EOFError:
        countersign = b""
    if not hmac.compare_digest(countersign, expected):
        raise ConnectionRefusedError("another process has that port")
