"""Minimising a loss over any pytree of parameters."""

import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from kmjax._runtime.operations import operation
from kmjax._runtime.precision import epsilon
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Table, as_batch, is_field
from kmjax.data.points import plain
from kmjax.kernel import Kernel
from kmjax.learn.descent import Descent, Point, Stop, with_given_steps, with_line_search
from kmjax.learn.free import free_vector, split
from kmjax.learn.problem import Problem
from kmjax.params.domains import is_numbers

Batches = Iterator[tuple[Any, ...]]


class Fit(NamedTuple):
    """The outcome of `fit`.

    `history` is the loss at the start and after each step. `reason` says why the run ended.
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
        optimizer: any optax optimiser. The default is L-BFGS, or Adam with minibatches.
        steps: the most steps from each start, by default 1000.
        starts: how many starts, all but the first scattered around `params`, or a list of further
            starts shaped like `params`. The run with the lowest loss is returned.
        data: a batch such as `(X, y)`. The loss is then called as `loss(params, batch)`.
        batch_size: how many rows of `data` each step sees.
        key: seeds the starts and the minibatches.
        tolerance: the relative gain that counts as none. The default is near round-off.
        progress: whether a run of over a second shows a bar, in a terminal or a notebook.
    """
    swapped = not callable(loss) or isinstance(loss, Kernel)
    if swapped or (optimizer is not None and not hasattr(optimizer, "update")):
        raise TypeError(
            "The order is fit(loss, params, optimizer, steps), with a function and an optax "
            f"optimiser such as optax.adam(0.01). Got {loss!r:.40} and {optimizer!r:.40}."
        )
    steps = _at_least(0, "steps", 1000 if steps is None else steps)
    tolerance = max(epsilon(), 1e-12) if tolerance is None else tolerance
    rng = np.random.default_rng(0 if key is None else np.asarray(jax.random.bits(key, (4,))))
    batches, per_pass = _batches(data, batch_size, rng)
    searches = optimizer is None and per_pass == 1
    if optimizer is None:
        optimizer = optax.lbfgs(memory_size=30, linesearch=None) if searches else optax.adam(0.01)
    arrays, rest = split(params)
    origins = _origins(arrays, starts, rng)
    problem = Problem(loss, optimizer, arrays, rest, next(batches))

    runs = []
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    for number, (problem.arrays, x) in enumerate(origins):
        point = problem.evaluate(x)
        if not point.finite:
            if number:
                continue
            _refuse(problem, point)
        if searches:
            args = point, tolerance, problem.logarithmic
            descent = with_line_search(problem.evaluate, problem.propose, *args)
        else:
            descent = with_given_steps(problem.evaluate, problem.propose, point, tolerance)
        label = f"fit {number + 1}/{len(origins)}" if len(origins) > 1 else "fit"
        with tqdm(range(steps), label, delay=1, disable=not (progress and watched)) as bar:
            run = _follow(descent, problem, point, batches, bar)
        if per_pass > 1:
            run = run._replace(loss=_mean_loss(problem, run.params, batches, per_pass))
        runs.append(run._replace(params=problem.params(run.params)))
    best = min(runs, key=lambda run: np.nan_to_num(run.loss, nan=np.inf))
    return best._replace(params=jax.tree.map(_as_given, params, best.params, is_leaf=is_numbers))


def _at_least(least: int, name: str, value: Any) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return value


def _as_given(given: Any, value: Any) -> Any:
    """`value` as nested lists if it was given so."""
    was_list = isinstance(given, list) and not isinstance(value, list)
    return jax.tree.unflatten(jax.tree.structure(given), value.ravel()) if was_list else value


@operation
def _bare(batch: Any) -> Any:
    """A batch as arrays, but for its data frames, whose columns keep their names."""
    return jax.tree.map(lambda x: x if isinstance(x, Table) else plain(x), batch, is_leaf=is_field)


def _batches(data: Any, size: int | None, rng: np.random.Generator) -> tuple[Batches, int]:
    """The loss's further arguments for each step, and how many steps make one pass over `data`."""
    if data is None:
        if size is not None:
            raise ValueError("batch_size needs data, as in fit(loss, params, data=(X, y), ...).")
        return itertools.repeat(()), 1
    data = _bare(as_batch(data))
    if size is None or _at_least(1, "batch_size", size) >= (n := count(data)):
        return itertools.repeat((data,)), 1
    data, per_pass = jax.device_get(data), -(-n // size)
    passes = (np.resize(rng.permutation(n), (per_pass, size)) for _ in itertools.count())
    return ((jax.device_put(take(data, rows)),) for order in passes for rows in order), per_pass


def _origins(
    arrays: Any, starts: int | Sequence[Any], rng: np.random.Generator
) -> list[tuple[Any, np.ndarray]]:
    """The arrays and the free vector of each start."""
    x = np.asarray(free_vector(arrays)[0])
    if not isinstance(starts, Sequence):
        shifts = rng.normal(size=(_at_least(1, "starts", starts) - 1, len(x)))
        return [(arrays, x), *((arrays, x + shift) for shift in shifts)]
    others = [split(start)[0] for start in starts]
    layout = lambda tree: (jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)])
    if any(layout(other) != layout(arrays) for other in others):
        raise ValueError("Each of starts needs the structure, the marks and the shapes of params.")
    return [(arrays, x), *((other, np.asarray(free_vector(other)[0])) for other in others)]


def _refuse(problem: Problem, point: Point) -> None:
    if complaint := problem.complaint(point.x):
        raise ValueError(f"The loss is not finite at the start. {complaint}")
    if not np.isfinite(point.loss):
        raise ValueError(
            f"The loss is {point.loss} at the start, and must be finite. Look for NaN in the data "
            "or the parameters, an overflow, or a log or a root of a negative number."
        )
    gradients = jax.tree.leaves_with_path(problem.unravel(jnp.asarray(point.gradient)))
    path = next(path for path, gradient in gradients if not jnp.isfinite(gradient).all())
    raise ValueError(
        f"The gradient in params{jax.tree_util.keystr(path)} is not finite at the start. A root or "
        "a norm at 0 does that, and so does a jnp.where that hides a NaN. Start elsewhere."
    )


def _follow(descent: Descent, problem: Problem, point: Point, batches: Batches, bar: tqdm) -> Fit:
    """Take up to the bar's number of steps. The result's `params` is still a free vector."""
    history, recent = [point.loss], deque([point.x], maxlen=8)
    stop = Stop(False, f"The loss was still moving after {len(bar)} steps. Allow more steps.")
    try:
        for _ in bar:
            problem.batch = next(batches)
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
    return Fit(recent[-1], history[-1], np.array(history), stop.converged, reason)


def _mean_loss(problem: Problem, x: np.ndarray, batches: Batches, number: int) -> float:
    losses = [problem.evaluate(x).loss for problem.batch in itertools.islice(batches, number)]
    return float(np.mean(losses))
