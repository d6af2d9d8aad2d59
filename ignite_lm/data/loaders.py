"""The batches that the Engines run over.

torch's DataLoader and DistributedSampler are not used: they cannot seek, they draw from the global
random stream, and they even out ranks with repeated examples.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ignite_lm.data import sampling
from ignite_lm.data.batches import Batch, Example, collate
from ignite_lm.data.mixture import Mixture


@dataclass(frozen=True)
class Dataset:
    """Examples, and how they become a batch."""

    examples: Sequence[Example]
    pad_id: int
    corrupt: Callable[[Example, np.random.Generator], Example]

    @property
    def mixture(self) -> Mixture | None:
        return self.examples if isinstance(self.examples, Mixture) else None

    def _seen(self, example: Example, index: int, *stream: int) -> Example:
        return self.corrupt(example, sampling.generator(*stream, index)) | {"index": index}

    def trained(self, index: int, seed: int, pass_: int) -> Example:
        example = sampling.in_pass(self.examples, index, seed, pass_)
        return self._seen(example, index, sampling.EXAMPLE, seed, pass_)

    def batch(self, indices: Sequence[int], *stream: int) -> Batch:
        return collate([self._seen(self.examples[i], i, *stream) for i in indices], self.pad_id)


class TrainingLoader:
    """This rank's shard of each global batch. An epoch ends with a short batch, never in the next one."""

    def __init__(
        self, dataset: Dataset, batch_size: int, seed: int, rank: int = 0, ranks: int = 1, workers: int = 0
    ) -> None:
        self.dataset, self._batch_size, self._seed = dataset, batch_size, seed
        self._rank, self._ranks, self._workers = rank, ranks, workers
        self.ahead: Callable[[Batch], Batch] = lambda batch: batch  # more work for the threads
        self.seek(1, 0)

    def __len__(self) -> int:
        return math.ceil(len(self.dataset.examples) / self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def seek(self, epoch: int, done: int) -> None:
        """Go on in `epoch`, after its first `done` batches."""
        self._batches = self._epoch(epoch, done)

    def close(self) -> None:
        """End the threads."""
        self._batches.close()

    def _epoch(self, epoch: int, done: int) -> Generator[Batch, None, None]:
        dataset = self.dataset
        if dataset.mixture:
            order, passes = dataset.mixture.order(self._seed, epoch)
        else:
            order = sampling.generator(sampling.ORDER, self._seed, epoch).permutation(len(dataset.examples))
            passes = np.broadcast_to(epoch, order.shape)

        def load(number: int) -> Batch:
            global_batch = range(len(order))[number * self._batch_size : (number + 1) * self._batch_size]
            shard = global_batch[self._rank :: self._ranks]
            # A rank with no shard must still take part in the backward pass, with zero weight.
            examples = [
                dataset.trained(int(order[at]), self._seed, int(passes[at]))
                for at in shard or global_batch[:1]
            ]
            return collate(examples, dataset.pad_id) | {"filler": not shard}

        if not self._workers:
            yield from map(load, range(done, len(self)))
            return
        with ThreadPoolExecutor(self._workers) as pool:
            ahead: deque[Future[Batch]] = deque()
            for number in range(done, len(self)):
                ahead.append(pool.submit(lambda number: self.ahead(load(number)), number))
                if len(ahead) > 2 * self._workers:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)


class EvaluationLoader:
    """Batches of like length and of one source, dealt out to the ranks. Each example is in exactly one."""

    def __init__(self, dataset: Dataset, batch_size: int, rank: int = 0, ranks: int = 1) -> None:
        self.dataset = dataset
        sizes = [len(example["input_ids"]) for example in dataset.examples]
        parts = dataset.mixture.ranges() if dataset.mixture else [range(len(sizes))]
        orders = [sorted(part, key=lambda index: -sizes[index]) for part in parts]
        batches = [own[at : at + batch_size] for own in orders for at in range(0, len(own), batch_size)]
        self._batches = batches[rank::ranks]
        self.common_length = len(batches) // ranks  # what every rank has

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return (self.dataset.batch(indices, sampling.EVALUATION) for indices in self._batches)
