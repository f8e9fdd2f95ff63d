"""An iterable of batches that Lightning does not shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class BatchStream[Batch]:
    """One rank's batches. Lightning uses a sized iterable unchanged, but would shard a DataLoader and repeat rows."""

    length: int
    generate: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return self.generate()
