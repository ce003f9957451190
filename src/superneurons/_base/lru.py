"""Caches results under a key that stands for their arguments, which the cache must not keep alive."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

Result = TypeVar("Result")


class LruCache(Generic[Result]):
    def __init__(self, max_count: int) -> None:
        self._slot_for: Callable[[Hashable], list[Result]] = lru_cache(max_count)(lambda key: [])

    def get(self, key: Hashable, make: Callable[..., Result], *args: object) -> Result:
        """Returns the result that is kept under `key`, which is `make(*args)` if there was none."""
        if not (slot := self._slot_for(key)):
            slot.append(make(*args))
        return slot[0]
