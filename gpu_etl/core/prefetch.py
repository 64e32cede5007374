"""Making the next items of an iterator on another thread, while the caller works on the last."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_CHECK_SECONDS = 0.1


class _End(NamedTuple):
    error: Exception | None = None


def prefetched(items: Iterator[T], most: int, thread_name: str) -> Iterator[T]:
    """Yield the items, of which up to `most` wait ready. The thread ends when the loop over them does."""
    ready = queue.Queue[T | _End](most)
    over = threading.Event()

    def offer(item: T | _End) -> bool:
        """Wait for room in the queue, and give False if the loop ends first."""
        while not over.is_set():
            with suppress(queue.Full):
                ready.put(item, timeout=_CHECK_SECONDS)
                return True
        return False

    def make() -> None:
        try:
            if all(map(offer, items)):
                offer(_End())
        except Exception as error:
            offer(_End(error))

    threading.Thread(target=make, name=thread_name, daemon=True).start()
    try:
        while not isinstance(item := ready.get(), _End):
            yield item
        if item.error:
            raise item.error
    finally:
        over.set()
