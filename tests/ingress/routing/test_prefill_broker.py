"""The ingress between a decoder and a prefiller, over real channels. Their engines only note what they are told."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, nullcontext
from types import SimpleNamespace

import pytest

from nemoserve.engine.requests import prefilling
from nemoserve.engine.requests.prefilling import answer_prefill
from nemoserve.protocol.calls import Frame
from nemoserve.protocol.prefill import Prompt, current_ingress
from nemoserve_ray.ingress.routing import prefill_broker
from nemoserve_ray.ingress.routing.prefill_broker import PrefillBroker
from nemoserve_ray.ingress.routing.replica_pool import ReplicaPool
from tests.ingress.helpers import let_tasks_run
from tests.support.channels import HEAD, call_named, listening, until

TOKENS = 600


class Pair:
    def __init__(self):
        self.outcomes = Counter()
        self.held = set()
        self.may_compute = asyncio.Event()
        self.may_compute.set()
        self.has_read = asyncio.Event()
        self.broker = PrefillBroker(lambda outcome, tokens: self.outcomes.update([(outcome, tokens)]))
        self.broker.max_wait_s = 60
        self.decoders = ReplicaPool()
        self.decoders.on_question = self.broker.take_question

    async def prefill(self, prompt, adapter_version, request_id):
        self.held.add(request_id)
        await self.may_compute.wait()
        return b"there"

    async def release_blocks(self, request_id):
        self.held.discard(request_id)

    async def decode(self, call):
        """The call's id is taken for the decoder's weights. The first frame has the reply."""
        question = current_ingress.get().ask(Prompt([1] * TOKENS, None, call.request_id))
        location = None
        try:
            location = await question.reply()
            yield Frame(HEAD, location or b"here", [], False)
            await self.has_read.wait()
        finally:
            question.close(TOKENS if location else 0)
        yield Frame(None, b"", [], True)

    async def where_computed(self, weights="weights"):
        answer = await self.decoders.send(call_named(weights))
        return (await answer.next_frame()).body


@pytest.fixture
async def pair():
    pair = Pair()
    async with AsyncExitStack() as stack:
        pair.decoder = await stack.enter_async_context(listening(pair.decode))
        prefiller = listening(lambda call: answer_prefill(pair, "weights", call, nullcontext()), capacity=1)
        pair.prefiller = await stack.enter_async_context(prefiller)
        for pool, server in ((pair.decoders, pair.decoder), (pair.broker.pool, pair.prefiller)):
            pool.update({"replica": server.address})
            stack.callback(pool.update, {})
        await until(lambda: pair.decoders.has_a_replica and pair.broker.pool.has_a_replica)
        yield pair


async def test_blocks_are_kept_until_the_decoder_has_read_them_and_a_full_prefiller_is_not_waited_for(pair):
    assert await pair.where_computed() == b"there"
    assert await pair.where_computed() == b"here"
    assert len(pair.held) == 1
    assert pair.broker.waiting_tokens == TOKENS
    pair.has_read.set()
    await until(lambda: not pair.held)
    assert pair.outcomes == {("moved", TOKENS): 1, ("no_room", 0): 1}


async def test_a_prefiller_with_other_weights_computes_nothing(pair):
    assert await pair.where_computed("later weights") == b"here"
    assert not pair.held


async def test_a_slow_prefiller_is_given_up_and_left_alone_for_a_while(pair):
    pair.may_compute.clear()
    pair.broker.max_wait_s = 0.01
    assert await pair.where_computed() == b"here"
    await until(lambda: not pair.held)
    pair.may_compute.set()
    pair.broker.max_wait_s = 60
    assert await pair.where_computed() == b"here"


async def test_a_client_that_leaves_ends_the_prefill(pair):
    pair.may_compute.clear()
    answer = await pair.decoders.send(call_named("weights"))
    await until(lambda: pair.held)
    assert pair.broker.waiting_tokens == TOKENS
    answer.close()
    await until(lambda: not pair.held)
    assert pair.broker.waiting_tokens == 0


@pytest.mark.parametrize(("lost", "module"), [("decoder", prefill_broker), ("prefiller", prefilling)])
async def test_blocks_that_a_decoder_may_still_read_outlast_a_lost_connection(pair, monkeypatch, lost, module):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)
        await pair.has_read.wait()

    monkeypatch.setattr(module, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    assert await pair.where_computed() == b"there"
    getattr(pair, lost).close()
    await until(lambda: waits)
    await let_tasks_run()
    assert waits == [module.ORPHANED_BLOCKS_LAST_S]
    assert pair.held
    pair.has_read.set()
    await until(lambda: not pair.held)
