"""Steady load on a service, for as long as a test does something to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MOST_REQUESTS = 20_000  # For each client.


@contextmanager
def steady_load(ask, clients):
    """Have each client call `ask` again and again. Yields the list of the results. A failure fails the test."""
    results = []
    stop = threading.Event()

    def keep_asking():
        for _ in range(_MOST_REQUESTS):
            if stop.is_set():
                return
            results.append(ask())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
        for client in running:
            client.result()
