"""The feed by which the Converter keeps every ingress's list of adapters in step."""

import asyncio

from nemoserve.adapters.views import AdapterState, AdapterView
from nemoserve_ray.model import adapter_feed
from nemoserve_ray.model.adapter_feed import AdapterFeed


async def let_other_tasks_run():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_a_change_counts_as_served_only_once_every_ingress_has_it(monkeypatch):
    monkeypatch.setattr(adapter_feed, "POLL_S", 0)  # No earlier Converter is waited for, and no poll waits.
    monkeypatch.setattr(adapter_feed, "GONE_AFTER_S", 10**6)
    feed = AdapterFeed("base", "/versions")
    old_at_a = await feed.next_snapshot("a", None, [])
    old_at_b = await feed.next_snapshot("b", None, [])

    feed.publish({"x": AdapterView(AdapterState.READY, "v2")})
    heard_by_all = asyncio.create_task(feed.until_heard())
    new_at_a = await feed.next_snapshot("a", old_at_a.revision, ["v1"])
    new_at_b = await feed.next_snapshot("b", old_at_b.revision, ["v1"])

    # An ingress confirms that it serves a revision by polling with it.
    await feed.next_snapshot("a", new_at_a.revision, [])
    await let_other_tasks_run()
    assert not heard_by_all.done(), "ingress b has not confirmed the change yet"
    assert feed.versions_in_use() == {"v1"}

    await feed.next_snapshot("b", new_at_b.revision, [])
    await heard_by_all
