"""Gives the ranks of a group an unused prefix in their store.

The store outlives groups and restarted ranks, and a group's name is reused, so no key that a rank
could derive by itself is safe from stale values. Each rank asks under a random name instead.
"""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist


def rendezvous(
    store: dist.Store, name: str, rank: int, world: int, timeout: timedelta, ready: bool = True
) -> tuple[dist.Store, bool]:
    """Waits for all ranks. Returns the store under the prefix, and whether all said `ready`."""
    start = time.monotonic()

    def wait_for(missing: Callable[[], list[int]]) -> None:
        while ranks := missing():
            waited = time.monotonic() - start
            if waited > timeout.total_seconds():
                raise dist.DistBackendError(
                    f"Group {name} timed out after {timeout.total_seconds():g} s waiting for "
                    f"{', '.join(f'rank {each}' for each in ranks)} to join it."
                )
            time.sleep(min(max(waited / 8, 0.0005), 0.05))

    def absent() -> list[int]:
        return [each for each in range(1, world) if not store.check([f"{prefix}/here/{each}"])]

    def invite() -> list[int]:
        ranks = absent()
        for each in ranks:
            if store.check([f"asks/{each}"]):
                ticket = store.get(f"asks/{each}").decode()
                if ticket not in invited:
                    invited.add(ticket)
                    store.set(ticket, prefix)
        return ranks

    prefix = token = secrets.token_hex(8)
    invited: set[str] = set()
    if rank == 0:
        wait_for(invite)
        ready &= all(store.get(f"{prefix}/here/{each}") == b"True" for each in range(1, world))
        store.set(f"{prefix}/ready", str(ready))
    else:
        store.set(f"asks/{rank}", token)
        wait_for(lambda: [] if store.check([token]) else [0])
        prefix = store.get(token).decode()
        store.set(f"{prefix}/here/{rank}", str(ready))
        wait_for(lambda: [] if store.check([f"{prefix}/ready"]) else absent() or [0])
        ready = store.get(f"{prefix}/ready") == b"True"
    return dist.PrefixStore(prefix, store), ready
