"""Work done in background threads, a bounded distance ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = 1
) -> Generator[Result]:
    """`map`, with the next `threads` results under way. Closing it ends the threads."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="torchsvm-data")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector may close this inside a starting thread, where a join deadlocks.
        pool.shutdown(wait=False, cancel_futures=True)
