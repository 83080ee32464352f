"""What the two ends of a channel say to each other. A message is a MessagePack array that starts with its kind."""

from typing import Any, NamedTuple

from nemoserve.errors import NemoserveError, RefusedError, ReplicaLostError, TurnedAwayError
from nemoserve.protocol.calls import AdapterRef, Call, Frame, ResponseHead, Resumption, Tenant

Fields = list[Any]
"""A message, or a named tuple in one, as MessagePack gives it back."""

# From the ingress. It numbers its calls, and the number follows the kind.
CALL = 0  # With the `Call`.
CANCEL = 1
CREDIT = 2  # With how many more bytes of the answer its client has taken.
REPLY = 6  # With the number of a question instead, and where the blocks are.

# From the replica.
FRAME = 3  # With the call's number and the `Frame`.
ERROR = 4  # With the call's number and `error_fields`. It ends the call.
LOAD = 5  # With how many calls it holds for other ingresses, and how many ingresses it has. Also a sign of life.
QUESTION = 7  # With a number of its own, the call's number, and a `Prompt`.
QUESTION_CLOSED = 8  # With that first number, and the tokens that were moved. It may come after its call has ended.

# A replica sends an answer no further ahead of its client than this, so that a slow reader holds up no other.
WINDOW_BYTES = 64 * 2**10


class ChannelAddress(NamedTuple):
    """How to reach one replica. It is handed only to Serve's controller, which tells the ingresses."""

    host: str
    port: int
    password: bytes  # An ingress sends this first.
    countersign: bytes  # The replica answers with this, since another process may have taken a dead one's port.
    capacity: int  # How many calls it runs at once.


def call_from(fields: Fields) -> Call:
    call = Call(*fields)
    return call._replace(
        resumption=call.resumption and Resumption(*call.resumption),
        adapter=call.adapter and AdapterRef(*call.adapter),
        avoid=tuple(call.avoid),
        tenant=call.tenant and Tenant(*call.tenant),
    )


def frame_from(fields: Fields) -> Frame:
    if fields[0]:
        head = ResponseHead(*fields[0])
        fields[0] = head._replace(more_headers=tuple((name, value) for name, value in head.more_headers))
    return Frame._make(fields)


def error_fields(error: Exception) -> Fields:
    match error:
        case RefusedError():
            return ["refused", error.message, error.status, error.code]
        case TurnedAwayError():
            return ["turned away", error.replica, error.had_begun]
        case ReplicaLostError():
            return ["lost", str(error)]
        case NemoserveError():
            return ["unavailable", str(error)]
    return ["unexpected", repr(error)]


def error_from(fields: Fields) -> Exception:
    match fields:
        case ["refused", message, status, code]:
            return RefusedError(message, status, code)
        case ["turned away", replica, had_begun]:
            return TurnedAwayError(replica, had_begun=had_begun)
        case ["lost", message]:
            return ReplicaLostError(message)
        case ["unavailable", message]:
            return NemoserveError(message)
    return RuntimeError(f"The replica failed: {fields[1]}")
