"""Points that come batch by batch, and need not fit in memory."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from kmjax._runtime.precision import float_type
from kmjax._runtime.progress import progress_bar
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch, as_batch, is_padded, match
from kmjax.data.fields import as_field, holds_one_array, standing_for

# A sample of a stream has up to this many points, and fewer if they would pass this many numbers.
_SAMPLE_POINTS, _SAMPLE_ENTRIES, _LEAST_SAMPLE = 2048, 2**22, 16


class Part(NamedTuple):
    """`length` points from number `start` on. The batch may repeat its last point after them."""

    batch: Batch
    start: int
    length: int

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Say in an error which batch its rows are counted in."""
        try:
            yield
        except ValueError as error:
            if self.start:
                error.args = (f"In the batch that starts at point {self.start}: {error}",)
            raise


class Stream:
    """Points in batches, which are read as they are needed.

    Args:
        batches: anything that can be iterated more than once, or a function that returns an
            iterator. Every pass must give the same batches in the same order.
        progress: whether to show a bar for a pass that takes over a second.
    """

    def __init__(self, batches: Iterable[Any] | Callable[[], Iterable[Any]], progress: bool = True):
        if isinstance(batches, Iterator):
            raise TypeError(
                "An iterator can be read only once, and a Stream may be read many times. Pass a "
                "function that returns it, as in km.Stream(lambda: read_batches())."
            )
        if not (
            callable(batches) or hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
        ):
            raise TypeError(f"Stream needs batches or a function for them, got {batches!r:.60}.")
        self._batches, self._progress = batches, progress
        # The digest of each batch of the first whole pass, which depends on how numbers are read.
        self._digests: dict[np.dtype, list[bytes]] = {}

    def __repr__(self) -> str:
        return "Stream(...)"

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "A km.Stream is taken only by Empirical, Conditional, diag, the X of nearest and the "
            "first batch of gram. Pass arrays here."
        )

    def parts(self, label: str) -> Iterator[Part]:
        """One pass. A short batch is filled up, so that it needs no compilation of its own."""
        known, digests = self._digests.get(float_type()), list[bytes]()
        given: Any = self._batches() if callable(self._batches) else self._batches
        first, start, rows = None, 0, 0
        with progress_bar(given, label, self._progress, known and len(known)) as batches:
            for data in batches:
                with Part(None, start, 0).named_in_errors():
                    batch = as_batch(_with_parts(data, given))
                    digests.append(_digest(batch))
                    if known and digests[-1:] != known[len(digests) - 1 : len(digests)]:
                        _refuse_change(len(digests))
                    if not (length := count(batch)):
                        continue
                    batch = match(batch, first := batch if first is None else first)
                if (rows := max(rows, length)) > length:
                    batch = select(batch, np.minimum(np.arange(rows), length - 1))
                yield Part(batch, start, length)
                start += length
        if known and len(digests) < len(known):
            _refuse_change(len(digests) + 1)
        if not start:
            raise ValueError("The stream is empty: it gave no points.")
        self._digests[float_type()] = digests


def _with_parts(data: Any, source: Any) -> Any:
    """A batch with its parts in a tuple. PyTorch's DataLoader gives them as a list of tensors."""
    if not isinstance(data, list):
        return data
    if getattr(getattr(source, "collate_fn", None), "__name__", None) == "default_collate":
        return tuple(_with_parts(part, source) for part in data)
    if data and type(data[0]).__module__ == "torch":
        raise TypeError(
            "A list of tensors may be the points of a batch or its parts. Give the parts as a "
            "tuple, as in km.Stream(lambda: map(tuple, loader)), and stack the points."
        )
    return data


def _digest(batch: Batch) -> bytes:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(batch):
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _refuse_change(number: int) -> NoReturn:
    raise ValueError(
        f"The stream differs from its first pass, from batch {number} on. Every pass must give "
        "the same batches in the same order: turn off shuffling and random augmentation."
    )


def _on_host(fn: Callable[..., np.ndarray], *batches: Batch) -> Batch:
    """`fn` of the arrays of some batches, in NumPy, which keeps all their digits."""

    def field(*given: Any) -> Any:
        arrays = (np.asarray(jax.tree.leaves(x)[0]) for x in given)
        return standing_for(as_field(fn(*arrays)), *given)

    return jax.tree.map(field, *batches, is_leaf=holds_one_array)


def select(batch: Batch, rows: Any) -> Batch:
    """`take` outside an operation."""
    return _on_host(lambda x: x[rows], batch)


def as_long_as(batch: Batch, *others: Batch) -> Batch:
    """`batch` with its sequences padded to the length of the longest of `others`."""

    def lengthened(own: Any, *rest: Any) -> Any:
        if not is_padded(own):
            return own
        more = max(x.mask.shape[1] for x in (own, *rest)) - own.mask.shape[1]
        return _on_host(lambda x: np.pad(x, [(0, 0), (0, more)] + [(0, 0)] * (x.ndim - 2)), own)

    is_whole = lambda x: is_padded(x) or holds_one_array(x)
    return jax.tree.map(lengthened, batch, *others, is_leaf=is_whole)


def _joined(batches: Sequence[Batch]) -> Batch:
    longest = select(batches[0], slice(0))
    for batch in batches:
        longest = as_long_as(longest, batch)
    return _on_host(lambda *xs: np.concatenate(xs), *(as_long_as(x, longest) for x in batches))


def gather(stream: Stream) -> Batch:
    """All the points of a stream."""
    return _joined([select(x.batch, slice(x.length)) for x in stream.parts("reading")])


def survey(stream: Stream) -> tuple[int, Batch]:
    """The number of points, and an evenly spaced sample that is padded like the longest."""
    sample, stride, total = None, 1, 0
    for batch, start, length in stream.parts("counting"):
        chosen, total = select(batch, slice(-start % stride, length, stride)), start + length
        sample = chosen if sample is None else _joined([sample, chosen])
        entries = max(sum(x.size for x in jax.tree.leaves(sample)) // count(sample), 1)
        while count(sample) > max(min(_SAMPLE_POINTS, _SAMPLE_ENTRIES // entries), _LEAST_SAMPLE):
            sample, stride = select(sample, slice(None, None, 2)), 2 * stride
    return total, sample
