"""Running a CPU's batches on two threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

MIN_BATCH_COUNT = 8
BatchFunction = Callable[[Any], torch.Tensor]


def consume_batches(
    function: BatchFunction, queue: Iterator[tuple[int, Any]], thread_count: int
) -> dict[int, torch.Tensor]:
    torch.set_num_threads(thread_count)
    return {index: function(batch) for index, batch in queue}


def map_batches(function: BatchFunction, batches: Sequence[Any]) -> list[torch.Tensor]:
    """Return `function` applied to each of `batches`, running two batches concurrently on half the cores each.

    This reduces the time spent at thread barriers. The last batch is typically smaller, so it is not paired.
    """
    thread_count = torch.get_num_threads()
    if thread_count % 2 or len(batches) < MIN_BATCH_COUNT:
        return list(map(function, batches))
    paired_count = (len(batches) - 1) // 2 * 2
    queue = enumerate(batches[:paired_count])
    try:
        with ThreadPoolExecutor(1) as executor:  # the caller is the second worker, as each thread has a heap
            future = executor.submit(consume_batches, function, queue, thread_count // 2)
            outputs = consume_batches(function, queue, thread_count // 2) | future.result()
    finally:
        torch.set_num_threads(thread_count)
    return [outputs[index] for index in range(paired_count)] + list(map(function, batches[paired_count:]))
