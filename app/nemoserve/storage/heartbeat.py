"""A bucket has no locks. So a process shows that it is alive by writing an object again and again."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import sleep

from nemoserve.errors import NemoserveError, OutputError
from nemoserve.storage.buckets import RemoteStore

CLAIM_INTERVAL_S = 4.0
_BEATS_UNTIL_LAPSED = 5

logger = logging.getLogger(__name__)


@contextmanager
def heartbeat(beat: Callable[[], object], interval_s: float) -> Iterator[None]:
    """Call `beat` at each interval, in a thread. An outage costs only those beats."""
    stopped = threading.Event()

    def keep_beating() -> None:
        while not stopped.wait(interval_s):
            try:
                beat()
            except NemoserveError as error:
                logger.debug("A heartbeat failed: %s", error)

    thread = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(CLAIM_INTERVAL_S)


@contextmanager
def sole_writer(claims: str, output: str) -> Iterator[Callable[[], None]]:
    """Keep other writers away from `output`, by a claim in the folder `claims`.

    The claim of a writer that was killed is waited out. Yields a function that raises if ours has lapsed meanwhile.
    """
    store = RemoteStore(claims)
    own_name = uuid.uuid4().hex
    own_claim = f"{claims}/{own_name}"

    def renew() -> None:
        if not store.file(own_claim):
            raise OutputError(f"This process stood still, and another has taken {output} over. Try again later.")
        store.write(own_claim, b"")

    store.write(own_claim, b"")
    try:
        with heartbeat(renew, CLAIM_INTERVAL_S):
            _outwait_others(store, claims, own_name, output)
            yield renew
    finally:
        with suppress(NemoserveError):  # It lapses by itself.
            store.remove_file(own_claim)


def _outwait_others(store: RemoteStore, claims: str, own_name: str, output: str) -> None:
    """Only the store's own clock is used, by comparing the others' claims with ours."""
    first_seen = {name: claim.modified for name, claim in store.objects(claims).items() if name != own_name}
    while first_seen:
        claims_now = store.objects(claims)
        is_superseded = own_name not in claims_now
        for name, modified in list(first_seen.items()):
            if is_superseded or (name in claims_now and claims_now[name].modified != modified):
                raise OutputError(f"Another process is writing to {output}. Wait for it, or choose another place.")
            if name not in claims_now:  # Its writer may have finished, and what it wrote must be looked at afresh.
                del first_seen[name]
            elif claims_now[own_name].modified - modified > _BEATS_UNTIL_LAPSED * CLAIM_INTERVAL_S:
                store.remove_file(f"{claims}/{name}")
                del first_seen[name]
        if first_seen:
            sleep(CLAIM_INTERVAL_S / 4)
