"""Hands out pages of the KV cache, and remembers full ones by what they hold. It holds no tensors."""

import hashlib
import heapq
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain


def page_key(before: bytes, columns: Iterable[Sequence[int]]) -> bytes:
    """It covers whole columns, since two voices can share token ids, and all that came before."""
    return hashlib.blake2b(
        before + array("q", chain.from_iterable(columns)).tobytes(), digest_size=20
    ).digest()


class Pages:
    def __init__(self, most_idle: int) -> None:
        self.count = 0  # how many the cache must have room for
        self._most_idle = most_idle
        self._free: list[int] = []
        self._users: Counter[int] = Counter()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # remembered and unused, oldest first

    @property
    def in_use(self) -> int:
        return len(self._users)

    def take(self) -> int:
        page = heapq.heappop(self._free) if self._free else self.count
        self.count = max(self.count, page + 1)
        self._users[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        page = self._by_key.get(key)
        if page is not None:
            self._idle.pop(page, None)
            self._users[page] += 1
        return page

    def remember(self, page: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prompt's end is forgotten before its start
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    heapq.heappush(self._free, page)

    def trim(self) -> None:
        """Forget the oldest idle pages, down to the limit."""
        while len(self._idle) > self._most_idle:
            page = next(iter(self._idle))
            del self._idle[page], self._by_key[self._keys.pop(page)]
            heapq.heappush(self._free, page)
