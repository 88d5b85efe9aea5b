"""Loading ahead, in threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import batched


def prefetch[T, R](load: Callable[[T], R], items: Iterable[T], overlap: bool = True) -> Iterator[R]:
    """`map`, with threads working a bounded way ahead. Pillow decodes and resizes without the GIL.

    Without `overlap` they rest while the caller works, since a network on the CPU stalls if one core is taken away.
    """
    workers = min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(workers) as pool:
        if not overlap:
            for chunk in batched(items, max(workers, 4)):
                futures = [pool.submit(load, item) for item in chunk]
                wait(futures)
                yield from (future.result() for future in futures)
            return
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
