"""The evaluator of a kernel, and the record of what is known about it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled, Separation
from kmjax._linalg.distances import row_distances
from kmjax._runtime.devices import map_devices
from kmjax._runtime.limits import fits_in_memory
from kmjax._runtime.nodes import Node
from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, take, write_tiles
from kmjax.data.batches import Batch

# What a plan keeps of each point of a batch: a pytree of arrays with one row per point.
Embedding = Any
RowMap = Callable[[Array], Array]
# For an H100, XLA reports 2.3 times the result for an RBF, and 4 times for a sum of three kernels.
_COPIES_OF_A_BLOCK = 8


class Waves(NamedTuple):
    """Random waves at the points of a batch, with a row for each point and a column for each wave.

    `k(s, t)` is the mean of `amplitudes[s] * amplitudes[t] * cos(angles[s] - angles[t])`.
    """

    amplitudes: Array
    angles: Array


class Traits(NamedTuple):
    """What an operation may rely on in a plan.

    Attributes:
        has_features: `features` gives a finite list of features.
        use_features: that list is also a sound and cheap way to compute with the kernel.
        stationary: the kernel depends only on the difference of two points.
        smooth: it has a second derivative where `s == t`. See also `Cusps`.
        leaves_range: its diagonal may underflow or overflow on ordinary points.
        constant: its value, if that is the same for all points.
        profile: its value at a squared Euclidean distance, if it depends on nothing else.
        spectrum: `spectrum(key, number, X)` draws that many of its `Waves`, if it has any.
    """

    has_features: bool = False
    use_features: bool = False
    stationary: bool = False
    smooth: Array | bool = True
    leaves_range: bool = False
    constant: Array | None = None
    profile: RowMap | None = None
    spectrum: Callable[[Array, int, Batch], Waves] | None = None

    @staticmethod
    def inherited(*parts: "Traits") -> "Traits":
        """The traits that pass from its parts to any plan that wraps or combines them."""
        smooth = (x.smooth if isinstance(x.smooth, bool) else x.smooth.all() for x in parts)
        return Traits(
            has_features=all(x.has_features for x in parts),
            use_features=all(x.use_features for x in parts),
            stationary=all(x.stationary for x in parts),
            smooth=functools.reduce(operator.and_, smooth),
            leaves_range=any(x.leaves_range for x in parts),
        )


FEATURES = Traits(has_features=True, use_features=True)


class Cusps(NamedTuple):
    """Part of an embedding, for a kernel whose smoothness depends on the points' dimension.

    `found` is 1 for each point if there is a cusp at `s == t`, and 0 otherwise.
    """

    found: Array


class Term(NamedTuple):
    """`scale * plan.block(A, B)`."""

    scale: Array | float
    plan: "Plan"
    A: Embedding
    B: Embedding


class Plan(Node):
    """Arrays, and the code that turns them and two batches into the values of a kernel.

    A subclass defines `embed`, `block` and `traits`, and `features` if the traits promise them.
    Every other method has a default that follows from those. An override must give the same
    result as the default, only faster or more accurately.

    `embed` runs once per batch, at the top level of an operation, and may `require`. Unless they
    say so, the other methods may not, as they also run inside loops over tiles.
    """

    @property
    def traits(self) -> Traits:
        return Traits()

    def embed(self, X: Batch) -> Embedding:
        """What `block` needs of each point."""
        raise NotImplementedError

    def block(self, A: Embedding, B: Embedding) -> Array:
        """The (n, m) matrix of the kernel between n and m embedded points."""
        raise NotImplementedError

    def features(self, A: Embedding) -> Array:
        """The (n, width) matrix F with `F @ F.T == block(A, A)`."""
        raise NotImplementedError

    def diagonal(self, A: Embedding) -> Array:
        """The diagonal of `block(A, A)`."""
        return jax.vmap(lambda a: self.block(take(a, None), take(a, None))[0, 0])(A)

    def log_block(self, A: Embedding, B: Embedding) -> Scaled:
        """`block` in a form that neither underflows nor overflows."""
        return Scaled.of(self.block(A, B))

    def log_diagonal(self, A: Embedding) -> Scaled:
        """`diagonal` in a form that neither underflows nor overflows."""
        return Scaled.of(self.diagonal(A))

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        """The matrix of `k(s, s) + k(t, t) - 2 k(s, t)`."""
        if self.traits.use_features:
            return row_distances(self.features(A), self.features(B))
        return (self.diagonal(A)[:, None] + self.diagonal(B)) - 2 * self.block(A, B)

    def mapped_features(self, A: Embedding, linear: RowMap) -> Array:
        """`linear(features(A))` for a linear map of each row, without holding all the features."""
        width = jax.eval_shape(self.features, take(A, slice(1))).shape[1]
        return map_tiles(lambda A: linear(self.features(A)), A, rows_per_tile(width))

    def queries(self, Y: Batch, points: float) -> Any:
        """What `against` needs of some points that will meet so many others. It may `require`."""
        return self.embed(Y)

    def against(self, X: Batch, queries: Any) -> Array:
        """The block of a batch with some `queries`, with its rows on the mesh. It may `require`."""
        return self.shared_block(self.embed(X), queries)

    def gram(self, X: Batch, Y: Batch | None) -> Array:
        """The block of two batches, with its rows on the mesh. It may `require`."""
        return self.shared_block(*embed_pair(self, X, Y))

    def shared_block(self, A: Embedding, B: Embedding) -> Array:
        """`block`, with its rows shared among the devices of the mesh."""
        return map_devices(
            lambda A, shared: _block_that_fits(shared[0], A, shared[1]), A, (self, B)
        )

    def terms(self, A: Embedding, B: Embedding) -> list[Term] | None:
        """`block` as a sum of simpler blocks, if a product with it is cheaper that way."""
        return None

    def normalized(self) -> "Plan | None":
        """The plan of the normalised kernel, if there is a better one than dividing."""
        return None


def _block_that_fits(plan: Plan, A: Embedding, B: Embedding) -> Array:
    """`plan.block`, in tiles where memory may not hold the temporaries of a whole one."""
    if fits_in_memory((count(A), count(B)), _COPIES_OF_A_BLOCK):
        return plan.block(A, B)
    return write_tiles(lambda A: plan.block(A, B), A, rows_held(count(B)))


def embed_pair(plan: Plan, X: Batch, Y: Batch | None) -> tuple[Embedding, Embedding]:
    """The embeddings of two batches. `Y` is None for `X` again."""
    A = plan.embed(X)
    return A, A if Y is None else plan.embed(Y)


def separation(plan: Plan, A: Embedding, B: Embedding) -> Separation:
    """A block, held by its diagonals and its squared distances."""
    return Separation(plan.diagonal(A)[:, None], plan.diagonal(B), plan.squared_distances(A, B))


def require_features(plan: Plan, who: str) -> None:
    """Raise unless the kernel has a finite list of features, which `who` needs."""
    if not plan.traits.has_features:
        raise TypeError(
            f"{who} needs a kernel with finitely many features, and this one has no finite list "
            "of them. Approximate it with km.nystrom or km.random_features."
        )


def is_smooth(plan: Plan, A: Embedding) -> Array:
    """Whether the kernel has a second derivative at `s == t`, for points like these."""
    parts = jax.tree.leaves(A, is_leaf=lambda x: isinstance(x, Cusps))
    flags = [jnp.all(x.found == 0) for x in parts if isinstance(x, Cusps)]
    return jnp.stack([jnp.all(plan.traits.smooth), *flags]).all()
