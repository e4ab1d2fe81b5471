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
from kmjax._runtime.transforms import usual_promotion
from kmjax.data.batches import as_batch
from kmjax.fit.curvature import FEW
from kmjax.fit.descent import Descent, Newton
from kmjax.fit.free import split
from kmjax.fit.loss import Loss
from kmjax.fit.objective import Objective, Point, Space
from kmjax.fit.optimizers import with_given_steps
from kmjax.fit.verdict import Verdict, out_of_steps
from kmjax.kernel import Kernel
from kmjax.params.domains import is_numbers

# For each start, the arrays that hold its untrained values, and its free vector.
Origins = list[tuple[Any, np.ndarray]]
# The relative gain that counts as none, where the round-off of the loss is smaller still.
_TOLERANCE = 1e-13


class Fit(NamedTuple):
    """The outcome of `fit`.

    `history` is the loss at the start and after each step. `converged` says that no direction
    lowers the loss any further. `verdict` says how the run ended, and `reason` explains that.
    """

    params: Any
    loss: float
    history: np.ndarray
    converged: bool
    reason: str
    verdict: Verdict


@usual_promotion()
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
        optimizer: an optax optimiser. The default is Newton's method, in float64 for up to
            1,024 parameters, or Adam with minibatches.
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
    objective = Loss(loss, space, in_float64, batch, None if whole else batch_size, rng)
    origins = starting_points(objective, starts, rng)
    objective.require_no_overflow(origins[0][1])
    if optimizer is None:
        return minimise(objective, origins, steps, progress, "fit", tolerance)

    propose = objective.steps_of(optimizer)
    least = max(objective.epsilon, 10 * _TOLERANCE) if tolerance is None else tolerance
    descend = lambda point: with_given_steps(objective, propose, point, least)
    return _best_run(objective, origins, descend, steps, progress, "fit")


def minimise(
    objective: Objective,
    origins: Origins,
    steps: int | None,
    progress: bool,
    label: str,
    tolerance: float | None = None,
) -> Fit:
    """The best run of the default method from each of the origins."""
    least = _TOLERANCE if tolerance is None else tolerance
    descend = lambda point: Newton(objective, point, least).run()
    return _best_run(objective, origins, descend, steps, progress, label)


def _best_run(
    objective: Objective,
    origins: Origins,
    descend: Callable[[Point], Descent],
    steps: int | None,
    progress: bool,
    label: str,
) -> Fit:
    steps = _at_least(0, "steps", 1000 if steps is None else steps)
    runs = []
    for number, (arrays, x) in enumerate(origins):
        objective.start_from(arrays)
        point = objective.evaluate(x)
        if not number:
            objective.require_sound_start(point)
        elif not point.finite:
            continue
        title = f"{label} {number + 1}/{len(origins)}" if len(origins) > 1 else label
        bar = progress_bar(range(steps), title, progress)
        # Trial steps may overflow, and descent tests for that itself.
        with bar, np.errstate(all="ignore"):
            runs.append(_follow(descend(point), objective, point, bar))
    best = min(runs, key=lambda run: np.nan_to_num(run.loss, nan=np.inf))
    given = objective.space.given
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
    objective: Objective, starts: int | Sequence[Any], rng: np.random.Generator
) -> Origins:
    """The arrays and the free vector of each start."""
    arrays = objective.space.arrays
    x = objective.position(arrays)
    if not isinstance(starts, Sequence):
        shifts = rng.normal(size=(_at_least(1, "starts", starts) - 1, len(x)))
        return [(arrays, x), *((arrays, x + shift) for shift in shifts)]
    others = [split(start)[0] for start in starts]
    layout = lambda tree: (jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)])
    if any(layout(other) != layout(arrays) for other in others):
        raise ValueError("Each of starts needs the structure, the marks and the shapes of params.")
    return [(arrays, x), *((other, objective.position(other)) for other in others)]


def _follow(descent: Descent, objective: Objective, point: Point, bar: tqdm) -> Fit:
    """Take up to the bar's number of steps."""
    history, recent = [point.loss], deque([point.x], maxlen=8)
    halfway = point
    try:
        for step in bar:
            objective.next_batch()
            point = next(descent)
            history.append(point.loss)
            recent.append(point.x)
            halfway = point if step <= len(bar) // 2 else halfway
            if not bar.disable:
                bar.set_postfix_str(f"loss={point.loss:.6g}", refresh=False)
        stop = out_of_steps(objective, halfway, point, len(bar))
    except StopIteration as end:
        stop = end.value
    reason = stop.reason
    if stop.obstacle is not None:
        complaint = objective.complaint(stop.obstacle)
        reason = f"{reason} {complaint}".strip()
        # On the very edge of a check, the loss may pass when compiled and fail when called.
        while complaint and len(recent) > 1 and objective.complaint(recent[-1]):
            del recent[-1], history[-1]
    loss = objective.whole_loss(recent[-1], history[-1])
    params, converged = objective.params(recent[-1]), stop.verdict is Verdict.MINIMUM
    return Fit(params, loss, np.array(history), converged, reason, stop.verdict)
