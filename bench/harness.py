"""Runs each contender in a process of its own, compares the results, then reports the ratios."""

import importlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from bench.devices import on_gpu, peak_mb, reset_peak, wait_for

# A contender is a module-level function. It takes the case's keyword arguments, does its imports
# and set-up, and returns the work: a function of no arguments that gives an array or a tuple.
Contender = Callable[..., Callable[[], Any]]


class Run(NamedTuple):
    """One contender's figures.

    `peak_mb` is the process's peak, with imports and compilation. `working_mb` is how far that peak
    rises during one warm call, less the result itself. On a GPU the peak is the device's, and the
    working memory is not known.
    """

    seconds: float
    first_seconds: float
    peak_mb: float
    working_mb: float
    sample: list[np.ndarray]


class Row(NamedTuple):
    """One case: the runs by contender, kmjax first. A skipped contender is left out."""

    case: str
    runs: dict[str, Run]


def _finish(result: Any) -> list[Any]:
    parts = list(result) if isinstance(result, tuple) else [result]
    for part in parts:
        wait_for(part)
    return parts


def _measure(contender: Contender, options: dict[str, Any], x64: bool) -> Run:
    jax = importlib.import_module("jax")
    config = jax.config
    config.update("jax_enable_x64", x64)
    # On a GPU, JAX's default matmul keeps three digits, where kmjax and PyTorch keep all.
    config.update("jax_default_matmul_precision", "highest" if on_gpu() else None)
    # The compiler starts up here, or a contender that compiles in its set-up would gain by that.
    jax.jit(abs)(0.0)
    work = contender(**options)
    times, peak, before = [], 0.0, 0.0
    while len(times) < 2 or (len(times) < 16 and sum(times[1:]) < 1.5):
        parts = None
        if len(times) == 1:
            peak = peak_mb()
            reset_peak()
            before = peak_mb()
        start = time.perf_counter()
        parts = _finish(work())
        times.append(time.perf_counter() - start)
        if len(times) == 2:
            rise = peak_mb() - before
    peak = max(peak, peak_mb())
    flat = [np.asarray(x.cpu() if hasattr(x, "cpu") else x).ravel() for x in parts]
    sample = [x[np.random.default_rng(0).integers(x.size, size=20_000)] for x in flat]
    return Run(
        min(times[1:]), times[0], peak, max(rise - sum(x.nbytes for x in flat) / 2**20, 0), sample
    )


def race(
    case: str,
    contenders: dict[str, Contender],
    *,
    tolerance: float,
    x64: bool = False,
    unchecked: tuple[str, ...] = (),
    **options: Any,
) -> Row:
    """Measure and print one case. The first contender is kmjax.

    Every other result must equal its result to `tolerance` times the largest entry, but for those
    named in `unchecked`, which do other work and serve as a yardstick.
    """
    runs: dict[str, Run] = {}
    print(f"\n{case}", flush=True)
    for name, contender in contenders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            outcome = pool.submit(_measure, contender, options, x64)
        # A peer may be missing, or may need more memory than there is.
        error = outcome.exception()
        if runs and (isinstance(error, ImportError) or "RESOURCE_EXHAUSTED" in str(error)):
            print(f"  {name:<14} skipped: {error}", flush=True)
            continue
        run = runs[name] = outcome.result()
        ours = next(iter(runs.values()))
        for mine, theirs in zip(ours.sample, run.sample, strict=name not in unchecked):
            if name not in unchecked:
                slack = tolerance * np.abs(theirs).max()
                np.testing.assert_allclose(mine, theirs, rtol=0, atol=slack, err_msg=name)
        working = "" if on_gpu() else f", {run.working_mb:5.0f} working"
        print(
            f"  {name:<14} {run.seconds * 1e3:9.1f} ms  {run.seconds / ours.seconds:6.2f}x   first "
            f"call {run.first_seconds:6.2f} s   peak {run.peak_mb:5.0f} MB{working}",
            flush=True,
        )
    return Row(case, runs)
