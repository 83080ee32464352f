"""Decide for each long prompt whether a prefiller computes it, and see it through. See `protocol/prefill.py`."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

import orjson
from cachetools import TTLCache

from nemoserve.background import run_to_its_end
from nemoserve.protocol.calls import Call
from nemoserve.protocol.prefill import ORPHANED_BLOCKS_LAST_S, PREFILL_PATH
from nemoserve_ray.channel.ingress_end import Answer, AskedQuestion
from nemoserve_ray.ingress.routing.replica_pool import ReplicaPool

# A prompt that found no room counts as waiting for this long, so that the autoscaler sees it.
_UNMET_DEMAND_LASTS_S = 5
_SLOW_REPLICA_RESTS_S = 30

logger = logging.getLogger("ray.serve")


class PrefillBroker:
    """Whatever goes wrong here, the decoder is told to compute the prompt itself."""

    def __init__(self, count: Callable[[str, int], None]) -> None:
        """`count` gets each prompt's outcome, and how many of its tokens were moved."""
        self.pool = ReplicaPool()
        self.max_wait_s = 0.0
        self._count = count
        self._computing_tokens = 0
        self._unmet_tokens: TTLCache[object, int] = TTLCache(100_000, _UNMET_DEMAND_LASTS_S)
        self._slow_replicas: TTLCache[str, None] = TTLCache(1000, _SLOW_REPLICA_RESTS_S)

    @property
    def waiting_tokens(self) -> int:
        """Those of the prompts that prefillers have in hand, or lately had no room for."""
        self._unmet_tokens.expire()
        return self._computing_tokens + sum(self._unmet_tokens.values())

    def take_question(self, call: Call, question: AskedQuestion) -> None:
        run_to_its_end(self._see_through(call, question))

    async def _see_through(self, call: Call, question: AskedQuestion) -> None:
        body = orjson.dumps(list(question.prompt))
        avoid = tuple(self._slow_replicas)
        prefill = call._replace(path=PREFILL_PATH, body=body, resumption=None, version=None, avoid=avoid)
        answer = self.pool.send_if_room(prefill)
        if answer is None:
            question.reply(None)
            self._unmet_tokens[object()] = len(question.prompt.token_ids)
            self._count("no_room", 0)
            return
        with closing(answer):  # Then the prefiller releases the blocks.
            location = await self._location_of_blocks(answer, question)
            if question.ended.done():
                self._count("abandoned", 0)
                return
            question.reply(location)
            moved_tokens = await question.ended if location else 0
            self._count("moved" if moved_tokens else "failed", moved_tokens or 0)
            if moved_tokens is None:
                await asyncio.sleep(ORPHANED_BLOCKS_LAST_S)

    async def _location_of_blocks(self, answer: Answer, question: AskedQuestion) -> bytes | None:
        tokens = len(question.prompt.token_ids)
        frame = asyncio.ensure_future(answer.next_frame())
        self._computing_tokens += tokens
        either: list[asyncio.Future[Any]] = [frame, question.ended]
        done, _ = await asyncio.wait(either, timeout=self.max_wait_s, return_when=asyncio.FIRST_COMPLETED)
        self._computing_tokens -= tokens
        if not done:
            logger.warning("The prefiller %s took longer than `prefill.max_wait_s`.", answer.replica)
            self._slow_replicas[answer.replica] = None
        if frame.cancel():
            return None
        if error := frame.exception():
            logger.info("The prefiller %s did not compute a prompt: %s", answer.replica, error)
            return None
        return frame.result().body or None
