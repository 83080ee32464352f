"""A request whose replica is lost goes on in another, or ends with an error that says why it cannot."""

from contextlib import aclosing

import pytest

from nemoserve.errors import ReplicaLostError
from tests.ingress.helpers import client_of, complete, counting_replica, served_model
from tests.support.fake_engine import counted
from tests.support.ray_cluster import events, text_of


class LostReplicas:
    """Counting replicas, of which the first few are lost. Only the very first sends a frame, and only of a stream.

    The counting engine stops halfway until the file `gate` exists, which it does once a replica is there to stay.
    """

    def __init__(self, gate, losses, later_weights="/weights"):
        self.gate = gate
        self.calls = []
        self._losses = losses
        self._later_weights = later_weights

    async def call_replica(self, call):
        self.calls.append(call)
        is_first = len(self.calls) == 1
        will_be_lost = len(self.calls) <= self._losses
        if not will_be_lost:
            self.gate.touch()
        replica = counting_replica("/weights" if is_first else self._later_weights)
        async with aclosing(replica(call)) as frames:
            if will_be_lost:
                if is_first and b'"stream":true' in call.body:
                    yield await anext(frames)
                raise ReplicaLostError("it was killed")
            async for frame in frames:
                yield frame


async def stream_eight_tokens(replicas, **fields):
    client = client_of(served_model(replicas.call_replica))
    response = await complete(client, stream=True, user=str(replicas.gate), **fields)
    return list(events(response.text.splitlines()))


@pytest.mark.parametrize("losses", [1, 2])
async def test_a_stream_goes_on_from_the_tokens_sent(losses, tmp_path):
    replicas = LostReplicas(tmp_path / "gate", losses)
    received = await stream_eight_tokens(replicas)
    assert text_of(received) == counted(8)
    assert received[-1] == "[DONE]"
    assert replicas.calls[-1].resumption.token_ids == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("losses", "later_weights", "fields", "cause"),
    [
        (3, "/weights", {}, "used up its retries"),
        (1, "/weights", {"n": 2}, "it uses `n`"),
        (1, "/other-weights", {}, "other weights"),
    ],
)
async def test_a_stream_that_cannot_go_on_exactly_ends_in_an_error(losses, later_weights, fields, cause, tmp_path):
    received = await stream_eight_tokens(LostReplicas(tmp_path / "gate", losses, later_weights), **fields)
    assert text_of(received) == counted(4)
    assert "[DONE]" not in received
    assert cause in received[-1]["error"]["message"]


async def test_an_unstreamed_request_is_sent_again_whatever_it_uses(tmp_path):
    replicas = LostReplicas(tmp_path / "gate", losses=2)
    response = await complete(client_of(served_model(replicas.call_replica)), seed=1, n=2)
    assert response.json()["choices"][0]["text"] == counted(8)
