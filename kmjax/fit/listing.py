"""A readable table of hyperparameters."""

from typing import Any, NamedTuple

import numpy as np

from kmjax.params.domains import leaves, numeric


class Hyperparameter(NamedTuple):
    """One row of the table. `path` leads to it from the top, as in `.kernels[1].lengthscale`."""

    name: str
    value: Any
    constraint: str
    trained: bool
    path: str


class Hyperparameters(tuple[Hyperparameter, ...]):
    """Rows that print as a table."""

    def __repr__(self) -> str:
        cells = [Hyperparameter._fields] + [
            (name, _brief(value), constraint, "yes" if trained else "no", path)
            for name, value, constraint, trained, path in self
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _brief(value: Any) -> str:
    if np.size(value) > 10:
        return f"array of shape {np.shape(value)}"
    text = np.array2string(np.asarray(value), formatter={"all": "{:.4g}".format})
    return " ".join(text.split())


def hyperparameters(params: Any) -> Hyperparameters:
    """The name, value and constraint of each hyperparameter, and whether it is trained.

    `params` is a kernel or any pytree that `fit` takes. The result is a tuple of named rows, and
    prints as a table.
    """
    return Hyperparameters(
        Hyperparameter(
            leaf.name or leaf.path, leaf.value, str(leaf.domain), leaf.trained, leaf.path
        )
        for leaf in leaves(numeric(params))
        if leaf.is_float and not leaf.domain.is_internal
    )
