"""Convert on the cluster: each shard is a Ray task, which reads only its own bytes and holds no device."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemoserve.conversion.shard_jobs import Advance, Receipt, Work, run_here
from nemoserve.conversion.shards import Shard
from nemoserve.errors import NemoserveError, OutputError
from nemoserve.storage.faults import AccessRefusedError

TASKS_PER_NODE = 2  # So that one shard is read while another is uploaded.
MAX_LOSSES_OF_A_SHARD = 3

logger = logging.getLogger("nemoserve.conversion")  # The command line prints the warnings of this one.


class _OutOfReach(NamedTuple):
    """The node cannot read the checkpoint, or cannot write the output."""

    reason: str


def _write_shard(work: Work, shard: Shard) -> Receipt | _OutOfReach | NemoserveError:
    """The task. An error is returned and not raised, because Ray would wrap it in a traceback."""
    try:
        work.require_reach()
    except NemoserveError as error:
        return _OutOfReach(str(error))
    try:
        return work.write(shard)
    except (AccessRefusedError, OutputError) as error:  # Another node may have the rights, or the room.
        return _OutOfReach(str(error))
    except NemoserveError as error:
        return error


def run_on_ray(work: Work, shards: Sequence[Shard], advance: Advance) -> dict[str, Receipt]:
    """Deal the shards out to the nodes as they become free. What no node can do is done in this process."""
    waiting = deque(shards)
    running: dict[ray.ObjectRef[Receipt], tuple[Shard, str]] = {}
    receipts: dict[str, Receipt] = {}
    losses: Counter[str] = Counter()
    left_out: set[str] = set()
    shared_work = ray.put(work)
    # Neither the head nor a pod with accelerators offers Ray a CPU.
    task = ray.remote(num_cpus=0, max_retries=0)(_write_shard)
    try:
        while True:
            busy = Counter(node for _, node in running.values())
            for node in _free_slots(busy, left_out)[: len(waiting)]:
                shard = waiting.popleft()
                strategy = NodeAffinitySchedulingStrategy(node, soft=False)
                running[task.options(scheduling_strategy=strategy).remote(shared_work, shard)] = shard, node
            if not running:
                return receipts | run_here(work, waiting, advance)

            (finished,), _ = ray.wait(list(running))
            shard, node = running.pop(finished)
            try:
                result = ray.get(finished)
            except ray.exceptions.RayError as error:
                losses[shard.name] += 1
                if losses[shard.name] == MAX_LOSSES_OF_A_SHARD:
                    cause = str(error).strip().splitlines()[-1]
                    raise NemoserveError(
                        f"The task for {shard.name} was lost {MAX_LOSSES_OF_A_SHARD} times ({cause}). Check the nodes' "
                        "memory. The next attempt goes on from here."
                    ) from None
                waiting.append(shard)
                continue
            if isinstance(result, NemoserveError):
                raise result
            if isinstance(result, _OutOfReach):
                if node not in left_out:
                    logger.warning("The node %s takes no part in the conversion: %s", node[:12], result.reason)
                left_out.add(node)
                waiting.append(shard)
            else:
                receipts[shard.name] = result
                advance(shard.weight_bytes)
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _free_slots(busy: Counter[str], left_out: set[str]) -> list[str]:
    """A node's id for each further task that it may take. Every node's first slot comes before any second one."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in left_out]
    return [node for slot in range(TASKS_PER_NODE) for node in nodes if busy[node] <= slot]
