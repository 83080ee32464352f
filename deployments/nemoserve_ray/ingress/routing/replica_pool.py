"""One model's replicas as one ingress reaches them: a channel to each, and a line of the calls that wait for room."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice

from nemoserve.background import keep_running
from nemoserve.protocol.calls import Call
from nemoserve_ray.channel.ingress_end import Answer, AskedQuestion, Channel, open_channel
from nemoserve_ray.channel.messages import ChannelAddress
from nemoserve_ray.ingress.routing.affinity import ReplicaRanker, unmarked
from nemoserve_ray.ingress.routing.ring import SHORTLIST_LENGTH, ReplicaRing

RECONNECT_AFTER_S = 0.5
# A replica that Serve has dropped, and that has not been heard for this many ticks, is on a node that lost power.
SILENT_TICKS = 10
_UNREACHABLE_TICKS = 10  # Until then, a replica that does not answer may just have died, and Serve will say so.

logger = logging.getLogger("ray.serve")


class _Replica:
    def __init__(self, name: str, address: ChannelAddress) -> None:
        self.name = name
        self.address = address
        self.is_listed = True  # Once Serve drops it, it gets no more calls, and finishes those that it has.
        self.channel: Channel | None = None
        self.failure = ""  # Why the last try to connect failed.
        self.silent_ticks = 0
        self.reads_at_last_tick = 0
        self.task: asyncio.Task[None] | None = None


class ReplicaPool:
    """Its owner calls `update` with Serve's list of replicas, and `tick` about once a second."""

    def __init__(self, on_no_replica: Callable[[], None] = lambda: None) -> None:
        """`on_no_replica` is called when a call is the first to wait for a model that has none."""
        self.on_question: Callable[[Call, AskedQuestion], None] | None = None
        self._on_no_replica = on_no_replica
        self._replicas: dict[str, _Replica] = {}
        self._ready: dict[str, Channel] = {}  # Those that are listed and connected.
        self._with_room: dict[str, Channel] = {}  # Those of them that take another call.
        self._ring: ReplicaRing | None = None  # Of the ready ones. It is made when it is next needed.
        self._ranker = ReplicaRanker()
        self._waiting: dict[asyncio.Future[Answer], Call] = {}  # In their order.

    @property
    def load(self) -> int:
        """How many calls of this ingress run or wait."""
        channels = (replica.channel for replica in self._replicas.values())
        return len(self._waiting) + sum(channel.open_calls for channel in channels if channel)

    @property
    def has_a_replica(self) -> bool:
        return bool(self._ready)

    @property
    def why_unreachable(self) -> str | None:
        """Set if Serve has replicas that it finds healthy, and this ingress has long reached none of them."""
        listed = [replica for replica in self._replicas.values() if replica.is_listed]
        if self._ready or not listed or any(replica.silent_ticks < _UNREACHABLE_TICKS for replica in listed):
            return None
        replica = listed[0]
        return f"{replica.address.host}:{replica.address.port} does not answer ({replica.failure or 'timed out'})"

    def update(self, addresses: Mapping[str, ChannelAddress]) -> None:
        for name in addresses.keys() - self._replicas.keys():
            replica = self._replicas[name] = _Replica(name, addresses[name])
            replica.task = keep_running(partial(self._stay_connected, replica), "talks to a replica", logger)
        for replica in self._replicas.values():
            replica.is_listed = replica.name in addresses
            self._reconsider(replica)
        self._place_waiting_calls()

    def tick(self) -> None:
        for replica in self._replicas.values():
            channel = replica.channel
            reads = channel.connection.reads if channel else 0
            is_silent = channel is None or (channel.open_calls and reads == replica.reads_at_last_tick)
            replica.silent_ticks = replica.silent_ticks + 1 if is_silent else 0
            replica.reads_at_last_tick = reads
            if channel and not replica.is_listed and replica.silent_ticks >= SILENT_TICKS:
                channel.connection.close()

    def send_if_room(self, call: Call) -> Answer | None:
        """For a call that never waits, and never goes to a replica that it is to avoid."""
        name = self._choose(call)
        return None if name is None or name in call.avoid else self._send_to(name, call)

    async def send(self, call: Call) -> Answer:
        """Send a call to the replica that suits it best, once one has room."""
        if answer := self._try_to_send(call):
            return answer
        placed: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting[placed] = call
        if not self._ready and len(self._waiting) == 1:
            self._on_no_replica()
        try:
            return await placed
        except asyncio.CancelledError:
            self._waiting.pop(placed, None)
            if placed.done() and not placed.cancelled() and not placed.exception():  # It was sent in that moment.
                placed.result().close()
            raise

    async def _stay_connected(self, replica: _Replica) -> None:
        while replica.is_listed:
            try:
                replica.channel = await open_channel(replica.address, partial(self._on_change, replica))
            except OSError as error:
                replica.failure = str(error)
            else:
                await self._use_channel(replica, replica.channel)
            await asyncio.sleep(RECONNECT_AFTER_S)
        del self._replicas[replica.name]

    async def _use_channel(self, replica: _Replica, channel: Channel) -> None:
        try:
            self._on_change(replica)
            await channel.run()
        finally:
            replica.channel = None
            self._reconsider(replica)

    def _on_change(self, replica: _Replica) -> None:
        self._reconsider(replica)
        if self._waiting:
            self._place_waiting_calls()

    def _reconsider(self, replica: _Replica) -> None:
        """Bring `_ready` and `_with_room` up to date for one replica."""
        name, channel = replica.name, replica.channel
        if channel and replica.is_listed:
            if name not in self._ready:
                self._ready[name], self._ring = channel, None
            if channel.takes_a_call:
                self._with_room[name] = channel
                return
        else:
            if self._ready.pop(name, None):
                self._ring = None
            if channel and not channel.open_calls:
                channel.connection.close()
        self._with_room.pop(name, None)

    def _place_waiting_calls(self) -> None:
        sent = []
        for placed, call in self._waiting.items():
            if not self._with_room:
                break
            if placed.cancelled():
                continue
            try:
                answer = self._try_to_send(call)
            except Exception as error:  # It is this call's fault, and must not end the channel whose news is read.
                placed.set_exception(error)
            else:
                if answer is None:
                    continue
                placed.set_result(answer)
            sent.append(placed)
        for placed in sent:
            del self._waiting[placed]

    def _try_to_send(self, call: Call) -> Answer | None:
        name = self._choose(call)
        return None if name is None else self._send_to(name, call)

    def _send_to(self, name: str, call: Call) -> Answer:
        channel = self._with_room[name]
        answer = channel.call(call)
        answer.replica = name
        if self.on_question:
            answer.on_question = partial(self.on_question, call)
        if call.affinity:
            self._ranker.record_routing(call.affinity, name)
        if not channel.takes_a_call:
            del self._with_room[name]
        return answer

    def _choose(self, call: Call) -> str | None:
        if len(self._ready) <= 1 or not self._with_room:
            return next(iter(self._with_room), None)
        has_another = any(name not in call.avoid for name in self._ready)
        avoided = call.avoid if has_another else ()
        self._ring = self._ring or ReplicaRing(self._ready)
        loads = self._loads(self._ring.shortlist(unmarked(call.affinity)), avoided)
        if previous := self._ranker.previous_replica(call.affinity):
            loads |= self._loads([previous], avoided)
        loads = loads or self._loads(self._with_room, avoided)
        if not loads:
            return None
        ranked = self._ranker.rank(call.affinity, loads)
        return next((name for name in ranked if self._with_room[name].has_free_place), ranked[0])

    def _loads(self, names: Iterable[str], avoided: tuple[str, ...]) -> dict[str, int]:
        """Those of the first few replicas that could take a call."""
        eligible = (name for name in names if name in self._with_room and name not in avoided)
        return {name: self._with_room[name].load for name in islice(eligible, SHORTLIST_LENGTH)}
