"""A request that is cancelled while it waits for the semaphore must not keep a place."""

import asyncio

import pytest

from nemoserve_ray.channel.resizable_semaphore import ResizableSemaphore
from tests.ingress.helpers import let_tasks_run


@pytest.mark.parametrize("was_just_given_a_place", [False, True])
async def test_a_cancelled_waiter_keeps_no_place(was_just_given_a_place):
    semaphore = ResizableSemaphore()
    semaphore.resize(1)
    await semaphore.acquire()
    waiter = asyncio.create_task(semaphore.acquire())
    await let_tasks_run()
    if was_just_given_a_place:
        semaphore.release()
    waiter.cancel()
    await let_tasks_run()
    if not was_just_given_a_place:
        semaphore.release()
    assert semaphore.try_acquire(), "the only place is still taken"
    assert not semaphore.try_acquire(), "the place was released twice"
