"""What every metric gives: an information in a form that can be inverted."""

from typing import Any, ClassVar, NamedTuple

from jax import Array

from kmjax._runtime.checks import Check
from kmjax._runtime.nodes import Node
from kmjax._runtime.precision import callers_type
from kmjax.density.model import Model
from kmjax.fisher.problem import Problem
from kmjax.fisher.rows import Rows, ScoreForm, Tile
from kmjax.kernel import Kernel
from kmjax.kernels.hosting import HostPlan
from kmjax.plans.base import Plan

# A score with at least this share of round-off holds no information: it is redundant.
REDUNDANT = 0.05
# Inverting a large information may lose this share of k(x, x), in float32 and in float64.
MOST_LOST_IN_FLOAT32, _MOST_LOST = 1e-3, 1e-6


def most_lost() -> float:
    """The most that k(s, t) may err, as a share of `sqrt(k(s, s) k(t, t))`."""
    return MOST_LOST_IN_FLOAT32 if callers_type().itemsize == 4 else _MOST_LOST


class Metric(Node):
    """`I + damping * identity`, ready to be inverted."""

    def whiten(self, S: Array) -> Array:
        """Rows of scores times a root of the inverse."""
        raise NotImplementedError

    def matrix(self, model: Model) -> Array:
        """The (P, P) matrix itself."""
        raise NotImplementedError

    def settled(self) -> "Metric":
        """The metric to keep, once it is concrete and so needs no derivatives."""
        return self

    def large_plan(self, problem: Problem, centre: Array | None) -> Plan | None:
        """The plan of a large model, if this metric can work with the factors of its scores."""
        return None

    def host_plan(self, k: Kernel, problem: Problem) -> HostPlan | None:
        """The steps of its kernel `k` that only the host can take, if there are any."""
        return None

    def squared_parts(self, S: Array) -> Array | None:
        """What `require_visible` needs of each row of scores."""
        return None

    def require_visible(self, squared_parts: Any) -> None:
        """Fail if the scores of a batch show a direction that the metric has lost."""


class Summary(NamedTuple):
    """What the checks need to know of an information, whatever its metric.

    With d the damping:

    Attributes:
        variances: the diagonal of I, and 0 for a parameter whose score is only round-off.
        mean_squares: `m' (I + d)^+ m` for each mean score m that `finish` was given. For data,
            it may be left out.
        rank: that of `I + d`.
        degrees: the trace of `I (I + d)^+`, which is the rank of I if d is 0.
        roundoff: the largest share of round-off in a whitened score.
        is_white: whether the whitened scores are uncorrelated.
        checks: those on the metric's own accuracy.
        doubtful: whether the builder's `fallback` must do the work again.
    """

    variances: Array
    mean_squares: Array | None
    rank: Array
    degrees: Array
    roundoff: Array
    is_white: Array
    checks: tuple[Check, ...]
    doubtful: Array


class Builder(Node):
    """Sums tiles of weighted scores into a metric. Only `moving` carries derivatives.

    A builder has no arrays, so it is part of the structure of the compiled code.
    """

    # Whether the metric keeps all the points, so that a stream may as well be read at once.
    holds_points: ClassVar[bool] = False

    @property
    def form(self) -> ScoreForm:
        """The form of the scores that `update` takes."""
        return "plain"

    def rows(self, rows: Rows) -> Rows:
        return rows._replace(form=self.form)

    def tile_rows(self, rows: Rows) -> int:
        return rows.tile_rows

    @property
    def earlier(self) -> "Builder | None":
        """The builder of an earlier pass over the points, if this one needs its last state."""
        return None

    def init(self, rows: Rows, earlier: Any) -> Any:
        """The state before the first tile."""
        raise NotImplementedError

    def update(self, state: Any, tile: Tile, rows: Rows) -> Any:
        """The state after one more tile."""
        raise NotImplementedError

    def trace(self, state: Any) -> Array:
        """The trace of the undamped information, from the last state."""
        raise NotImplementedError

    def finish(
        self, state: Any, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        """The metric and its summary. The rows of `means` follow `Rows.multipliers`."""
        raise NotImplementedError

    def moving(self, metric: Any, rows: Rows, damping: Array) -> Metric:
        """The metric that `finish` gave, with its derivatives in the rows and the damping."""
        raise NotImplementedError

    @property
    def fallback(self) -> "Builder | None":
        """The slower builder for the cases that this one finds doubtful."""
        return None
