"""Gives the ranks of a group an unused prefix in their store.

The store outlives groups and restarted ranks, and a group's name is reused, so no key that a rank
could derive by itself is safe from stale values. Each rank asks under a random name instead:

1. It posts `ask NAME` in rank 0's mailbox, and rank 0 sets NAME to the prefix.
2. It posts `here PREFIX RANK READY`, which no earlier attempt can have written.
3. Once all have, rank 0 empties the mailbox and sets `PREFIX/ready`. The last to read that
   deletes it.

So every rank polls one key at a time. Nobody calls the store's own `wait`, or `get` on a key that
may be absent, since those ignore Ctrl-C and keep other threads from the store.
"""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

# In seconds. The shortest grows with the group, so that a large one does not swamp its store.
_SHORTEST_PAUSE_PER_RANK = 1e-4
_LONGEST_PAUSE = 0.5

_Answer = TypeVar("_Answer")


def _delete(store: dist.Store, keys: Iterable[str]) -> None:
    with suppress(Exception):  # A user's store that cannot delete may raise anything.
        for key in keys:
            store.delete_key(key)


class _Mailbox:
    """Numbered messages, which any rank posts and rank 0 reads."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        # Only a store that cannot delete has this key.
        self._first = self._last = int(store.get("mail/read")) if store.check(["mail/read"]) else 0
        self._unread: list[int] = []

    @staticmethod
    def post(store: dist.Store, message: str) -> None:
        store.set(f"mail/{store.add('mail/count', 1)}", message)

    def take(self) -> list[str]:
        last = self._store.add("mail/count", 0)
        numbers = [*self._unread, *range(self._last + 1, last + 1)]
        self._last, self._unread, messages = last, [], []
        for number in numbers:
            if self._store.check([f"mail/{number}"]):
                messages.append(self._store.get(f"mail/{number}").decode())
            else:  # Its sender has yet to write it, or has died.
                self._unread.append(number)
        return messages

    def empty(self) -> None:
        """Only while nobody posts. The count goes last, or a crash could have a number reused."""
        keys = [f"mail/{number}" for number in range(self._first + 1, self._last + 1)]
        _delete(self._store, keys if self._first else [*keys, "mail/count"])
        if self._store.check(["mail/count"]):
            self._store.set("mail/read", str(self._last))


class _Meeting:
    def __init__(self, store: dist.Store, name: str, world: int, timeout: timedelta) -> None:
        self._store, self._name, self._world = store, name, world
        self._limit = timeout.total_seconds()
        self._deadline = time.monotonic() + self._limit

    def lead(self, ready: bool) -> tuple[str, bool]:
        store, prefix, mailbox = self._store, secrets.token_hex(8), _Mailbox(self._store)
        absent = (1 << self._world) - 2  # A bit for each rank.
        spent: set[str] = set()
        while absent:
            # The others read it at their timeout, in place of asking about every rank.
            store.set(f"{prefix}/absent", f"{absent:x}")
            if not (messages := self._poll(mailbox.take)):
                _Mailbox.post(store, f"failed {prefix}")
                raise self._timed_out(absent)
            for kind, name, *rest in map(str.split, messages):
                if kind == "ask":
                    store.set(name, prefix)
                    spent.add(name)
                elif name == prefix:
                    absent &= ~(1 << int(rest[0]))
                    ready &= rest[1] == "True"
                else:  # From an earlier attempt, whose keys go once every rank is in this one.
                    spent.add(f"{name}/absent")
        _delete(store, spent)
        mailbox.empty()
        store.set(f"{prefix}/ready", str(ready))
        return prefix, ready

    def follow(self, rank: int, ready: bool) -> tuple[str, bool]:
        store, name = self._store, secrets.token_hex(8)
        _Mailbox.post(store, f"ask {name}")
        if not self._poll(lambda: store.check([name])):
            raise self._timed_out(1)
        prefix = store.get(name).decode()
        _Mailbox.post(store, f"here {prefix} {rank} {ready}")
        if not self._poll(lambda: store.check([f"{prefix}/ready"])):
            raise self._timed_out(int(store.get(f"{prefix}/absent"), 16) & ~(1 << rank) or 1)
        return prefix, store.get(f"{prefix}/ready") == b"True"

    def leave(self, prefix: str) -> None:
        # The store may be in rank 0, which need not wait for this.
        with suppress(RuntimeError):
            if self._store.add(f"{prefix}/left", 1) == self._world:
                _delete(self._store, (f"{prefix}/{key}" for key in ("absent", "ready", "left")))

    def _poll(self, ask: Callable[[], _Answer]) -> _Answer:
        """Its first true answer, or its last at the deadline. Pauses add an eighth to a wait."""
        start = time.monotonic()
        while not (answer := ask()) and (now := time.monotonic()) < self._deadline:
            pause = max((now - start) / 8, self._world * _SHORTEST_PAUSE_PER_RANK)
            time.sleep(min(pause, _LONGEST_PAUSE, self._deadline - now))
        return answer

    def _timed_out(self, absent: int) -> Exception:
        ranks = ", ".join(f"rank {each}" for each in range(self._world) if absent >> each & 1)
        return dist.DistBackendError(
            f"Group {self._name} timed out after {self._limit:g} s waiting for {ranks} to join it."
        )


def rendezvous(
    store: dist.Store, name: str, rank: int, world: int, timeout: timedelta, ready: bool = True
) -> tuple[dist.Store, bool]:
    """Waits for all ranks. Returns the store under the prefix, and whether all said `ready`."""
    meeting = _Meeting(store, name, world, timeout)
    prefix, ready = meeting.lead(ready) if rank == 0 else meeting.follow(rank, ready)
    meeting.leave(prefix)
    return dist.PrefixStore(prefix, store), ready
