"""Overlapping host work with device work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_batches[Item, Batch](prepare_batch: Callable[[Item], Batch], items: Sequence[Item]) -> Iterator[Batch]:
    """Return `map(prepare_batch, items)`, computed one item ahead in a worker thread. It starts immediately."""
    if len(items) < 2:
        return map(prepare_batch, items)
    executor = ThreadPoolExecutor(1, "prefetch")
    return _yield_batches(executor, executor.submit(prepare_batch, items[0]), prepare_batch, items[1:])


def _yield_batches[Item, Batch](
    executor: ThreadPoolExecutor, future: Future[Batch], prepare_batch: Callable[[Item], Batch], items: Sequence[Item]
) -> Iterator[Batch]:
    try:
        for item in items:
            next_future = executor.submit(prepare_batch, item)
            yield future.result()
            future = next_future
        yield future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
