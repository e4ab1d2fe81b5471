"""The table of estimates that a paper reports."""

import collections
import dataclasses
import html
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from scipy.special import ndtr, ndtri

from kmjax._runtime.checks import checked
from kmjax._runtime.holding import PyTree
from kmjax._runtime.host import to_host
from kmjax._runtime.transforms import is_traced
from kmjax.kernel import Kernel
from kmjax.stats.inference import Function, errors_of, spread_of

_FORMATS = {
    "estimate": ".5g",
    "error": ".4g",
    "z": ".2f",
    "p": ".2g",
    "lower": ".4g",
    "upper": ".4g",
}
_HEADINGS = "", "estimate", "error", "z", "p", "lower 95%", "upper 95%"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A row for each of `names`. `p` is two-sided, and `lower` to `upper` is the 95% interval."""

    names: tuple[str, ...]
    estimate: np.ndarray
    error: np.ndarray
    z: np.ndarray
    p: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def to_frame(self) -> Any:
        """The table as a pandas frame, with the names as its index."""
        import pandas

        return pandas.DataFrame({x: getattr(self, x) for x in _FORMATS}, index=list(self.names))

    def _rows(self) -> Iterator[list[str]]:
        for i, name in enumerate(self.names):
            cells = [format(getattr(self, column)[i], spec) for column, spec in _FORMATS.items()]
            if self.error[i] == 0 or self.error[i] == np.inf:
                cells[1:] = ["not identified" if self.error[i] else "fixed", "", "", "", ""]
            yield [name, *cells]

    def __repr__(self) -> str:
        rows = [list(_HEADINGS), *self._rows()]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
        return "\n".join("  ".join(line).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{heading}</th>" for heading in _HEADINGS)
        body = "".join(
            f"<tr><th>{html.escape(name)}</th>{''.join(f'<td>{x}</td>' for x in cells)}</tr>"
            for name, *cells in self._rows()
        )
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _names_at(path: tuple[Any, ...], names: Any) -> Any:
    """What `names` says of the leaf at `path`, or None."""
    for key in path:
        if not isinstance(names, Mapping):
            return None
        names = names.get(key)
    return names


def _require_known(names: Any, paths: list[tuple[Any, ...]], at: tuple[Any, ...] = ()) -> None:
    if isinstance(names, Mapping):
        for key, inner in names.items():
            _require_known(inner, paths, (*at, key))
    elif at not in paths:
        raise ValueError(
            f"names has labels for {'.'.join(map(str, at)) or 'all entries'}, but the arrays are "
            f"{['.'.join(map(str, path)) for path in paths]}. Give a dict with some of those keys."
        )


def _labels(estimates: PyTree, names: Any, whole: str) -> tuple[str, ...]:
    """A label for each entry. One from `names` stands alone, unless another entry has it too."""
    key = lambda x: next(getattr(x, name) for name in ("key", "name", "idx") if hasattr(x, name))
    leaves = {tuple(map(key, path)): x for path, x in jax.tree.leaves_with_path(estimates)}
    if () not in leaves and not isinstance(names, Mapping | None):
        # One list names all entries in turn.
        leaves = {(): np.zeros(sum(x.size for x in leaves.values()))}
    if names is not None:
        _require_known(names, list(leaves))
    short, long = list[str](), list[str]()
    for path, leaf in leaves.items():
        stem = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
        stem, given = stem[1:] if stem.startswith(".") else whole + stem, _names_at(path, names)
        indices = [", ".join(map(str, index)) for index in np.ndindex(leaf.shape)]
        own = (
            indices
            if given is None
            else [given]
            if isinstance(given, str)
            else list(map(str, given))
        )
        if len(own) != leaf.size:
            raise ValueError(
                f"names has {len(own)} labels for {stem}, which has {leaf.size} entries."
            )
        full = [f"{stem}[{label}]" if label else stem for label in own]
        short, long = short + (full if given is None else own), long + full
    counts = collections.Counter(short)
    return tuple(x if counts[x] == 1 else full for x, full in zip(short, long, strict=True))


@checked
def summary(
    k: Kernel,
    X: Any,
    robust: bool = False,
    *,
    groups: Any = None,
    lags: int | None = None,
    weights: Any = None,
    of: Function | None = None,
    names: Any = None,
) -> Summary:
    """A table of each estimate, its standard error, z, the p-value and the 95% interval.

    It prints in a terminal and in a notebook, and `.to_frame()` gives it to pandas. `names` labels
    entries, as in `{"beta": X.columns}`. The other arguments are those of `covariance`.

    Examples:
        >>> coin = lambda logit, x: jax.nn.log_sigmoid((2 * x - 1) * logit)
        >>> km.summary(km.Fisher(coin, np.log(1.5), km.Finite([0, 1])), [1] * 60 + [0] * 40)
               estimate   error     z      p  lower 95%  upper 95%
        theta   0.40547  0.2041  1.99  0.047   0.005389     0.8055
    """
    spread = spread_of("summary", k, X, robust, groups, lags, weights, of)
    if is_traced(spread):
        raise TypeError("summary cannot run under jit, grad or vmap. Use km.standard_errors.")
    flat = lambda tree: np.concatenate([np.ravel(np.asarray(x)) for x in jax.tree.leaves(tree)])
    estimate, error = flat(spread.value.estimates), errors_of(to_host(spread.value))
    z = estimate / np.where((error > 0) & (error < np.inf), error, np.nan)
    labels = _labels(spread.value.estimates, names, "theta" if of is None else "value")
    reach = ndtri(0.975) * error
    return Summary(
        labels, estimate, error, z, 2 * ndtr(-np.abs(z)), estimate - reach, estimate + reach
    )
