"""Minimising a loss over any pytree of parameters."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from kmjax._runtime.progress import progress_bar
from kmjax._runtime.tiling import count
from kmjax.data.batches import as_batch
from kmjax.fit.curvature import FEW
from kmjax.fit.descent import Descent, QuasiNewton, Stop, with_given_steps
from kmjax.fit.free import split
from kmjax.fit.loss import Loss
from kmjax.fit.problem import Problem, Space
from kmjax.fit.search import Point
from kmjax.kernel import Kernel
from kmjax.params.domains import is_numbers

# For each start, the arrays that hold its untrained values, and its free vector.
Origins = list[tuple[Any, np.ndarray]]
# The relative gain that counts as none, where the round-off of the loss is smaller still.
_TOLERANCE = 1e-13


class Fit(NamedTuple):
    """The outcome of `fit`.

    `history` is the loss at the start and after each step. `converged` says that no direction
    lowers the loss any further, and `reason` why the run ended.
    """

    params: Any
    loss: float
    history: np.ndarray
    converged: bool
    reason: str


def fit(
    loss: Callable[..., Array],
    params: Any,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    *,
    starts: int | Sequence[Any] = 1,
    data: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    tolerance: float | None = None,
    progress: bool = True,
) -> Fit:
    """The parameters that minimise `loss(params)`, within their constraints.

    Args:
        loss: gives one number. It is handed the parameters without their marks.
        params: any pytree, such as a kernel, or a dict of kernels, marks and numbers.
        optimizer: an optax optimiser. The default is BFGS from the measured curvature, in float64
            for up to 1,024 parameters, or Adam with minibatches.
        steps: the most steps from each start, by default 1000.
        starts: how many starts, all but the first scattered around `params`, or a list of further
            starts shaped like `params`. The run with the lowest loss is returned.
        data: a batch such as `(X, y)`. The loss is then called as `loss(params, batch)`.
        batch_size: how many rows of `data` each step sees.
        key: seeds the starts and the minibatches.
        tolerance: the relative gain that counts as none. The default is near round-off.
        progress: whether a run of over a second shows a bar, in a terminal or a notebook.

    Examples:
        >>> result = km.fit(lambda scale: scale + 4 / scale, km.Positive(1.0))
        >>> result.converged, round(float(result.params.value), 4)
        (True, 2.0)
    """
    swapped = not callable(loss) or isinstance(loss, Kernel)
    if swapped or (optimizer is not None and not hasattr(optimizer, "update")):
        raise TypeError(
            "The order is fit(loss, params, optimizer, steps), with a function and an optax "
            f"optimiser such as optax.adam(0.01). Got {loss!r:.40} and {optimizer!r:.40}."
        )
    if data is None and batch_size is not None:
        raise ValueError("batch_size needs data, as in fit(loss, params, data=(X, y), ...).")
    batch = None if data is None else as_batch(data)
    whole = batch_size is None or _at_least(1, "batch_size", batch_size) >= count(batch)
    if optimizer is None and not whole:
        optimizer = optax.adam(0.01)
    space, rng = Space(params), generator(key)
    in_float64 = optimizer is None and space.size <= FEW
    problem = Loss(loss, space, in_float64, batch, None if whole else batch_size, rng)
    origins = starting_points(problem, starts, rng)
    problem.require_no_overflow(origins[0][1])
    if optimizer is None:
        return minimise(problem, origins, steps, progress, "fit", tolerance)

    propose = problem.steps_of(optimizer)
    least = max(problem.epsilon, 10 * _TOLERANCE) if tolerance is None else tolerance
    descend = lambda point: with_given_steps(problem, propose, point, least)
    return _best_run(problem, origins, descend, steps, progress, "fit")


def minimise(
    problem: Problem,
    origins: Origins,
    steps: int | None,
    progress: bool,
    label: str,
    tolerance: float | None = None,
) -> Fit:
    """The best run of the default method from each of the origins."""
    least = _TOLERANCE if tolerance is None else tolerance
    descend = lambda point: QuasiNewton(problem, point, least).run()
    return _best_run(problem, origins, descend, steps, progress, label)


def _best_run(
    problem: Problem,
    origins: Origins,
    descend: Callable[[Point], Descent],
    steps: int | None,
    progress: bool,
    label: str,
) -> Fit:
    steps = _at_least(0, "steps", 1000 if steps is None else steps)
    runs = []
    for number, (arrays, x) in enumerate(origins):
        problem.start_from(arrays)
        point = problem.evaluate(x)
        if not point.finite:
            if number:
                continue
            _refuse(problem, point)
        title = f"{label} {number + 1}/{len(origins)}" if len(origins) > 1 else label
        bar = progress_bar(range(steps), title, progress)
        # Trial steps may overflow, and descent tests for that itself.
        with bar, np.errstate(all="ignore"):
            runs.append(_follow(descend(point), problem, point, bar))
    best = min(runs, key=lambda run: np.nan_to_num(run.loss, nan=np.inf))
    given = problem.space.given
    return best._replace(params=jax.tree.map(_as_given, given, best.params, is_leaf=is_numbers))


def generator(key: Array | None) -> np.random.Generator:
    """The source of the starts and the minibatches."""
    return np.random.default_rng(0 if key is None else np.asarray(jax.random.bits(key, (4,))))


def _at_least(least: int, name: str, value: Any) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return value


def _as_given(given: Any, value: Any) -> Any:
    """`value` as nested lists if it was given so."""
    was_list = isinstance(given, list) and not isinstance(value, list)
    return jax.tree.unflatten(jax.tree.structure(given), value.ravel()) if was_list else value


def starting_points(
    problem: Problem, starts: int | Sequence[Any], rng: np.random.Generator
) -> Origins:
    """The arrays and the free vector of each start."""
    arrays = problem.space.arrays
    x = problem.position(arrays)
    if not isinstance(starts, Sequence):
        shifts = rng.normal(size=(_at_least(1, "starts", starts) - 1, len(x)))
        return [(arrays, x), *((arrays, x + shift) for shift in shifts)]
    others = [split(start)[0] for start in starts]
    layout = lambda tree: (jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)])
    if any(layout(other) != layout(arrays) for other in others):
        raise ValueError("Each of starts needs the structure, the marks and the shapes of params.")
    return [(arrays, x), *((other, problem.position(other)) for other in others)]


def _refuse(problem: Problem, point: Point) -> None:
    if complaint := problem.complaint(point.x):
        raise ValueError(f"The loss is not finite at the start. {complaint}")
    if not np.isfinite(point.loss):
        raise ValueError(
            f"The loss is {point.loss} at the start, and must be finite. Look for NaN in the data "
            "or the parameters, an overflow, or a log or a root of a negative number."
        )
    raise ValueError(
        f"The gradient in {problem.name(~np.isfinite(point.gradient))} is not finite at the start. "
        "A root or a norm at 0 does that, and so does a jnp.where that hides a NaN. Start "
        "elsewhere."
    )


def _follow(descent: Descent, problem: Problem, point: Point, bar: tqdm) -> Fit:
    """Take up to the bar's number of steps."""
    history, recent = [point.loss], deque([point.x], maxlen=8)
    stop = Stop(False, f"The loss was still moving after {len(bar)} steps. Allow more steps.")
    try:
        for _ in bar:
            problem.next_batch()
            point = next(descent)
            history.append(point.loss)
            recent.append(point.x)
            bar.set_postfix_str(f"loss={point.loss:.6g}", refresh=False)
    except StopIteration as end:
        stop = end.value
    reason = stop.reason
    if stop.obstacle is not None:
        complaint = problem.complaint(stop.obstacle)
        reason = f"{reason} {complaint}".strip()
        # On the very edge of a check, the loss may pass when compiled and fail when called.
        while complaint and len(recent) > 1 and problem.complaint(recent[-1]):
            del recent[-1], history[-1]
    loss = problem.whole_loss(recent[-1], history[-1])
    return Fit(problem.params(recent[-1]), loss, np.array(history), stop.converged, reason)
