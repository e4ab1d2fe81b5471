"""Refusing labels that would otherwise be ignored."""

from typing import Any

import jax

from kmjax.data.reading import column_names, index_of, is_container

_LABELLED_HYPERPARAMETER = (
    "A hyperparameter goes by position, so the labels of this one would be ignored. Put it in the "
    "order of your data and drop them, as in values[frame.columns].to_numpy()."
)


def require_same_index(**parts: Any) -> None:
    """Raise if pandas objects whose rows are paired, such as `X` and `y`, label them differently.

    Each part is named by its keyword, and may be a tuple or a dict of batches.
    """
    indexes = [
        (name + jax.tree_util.keystr(path), index)
        for name, part in parts.items()
        for path, leaf in jax.tree.leaves_with_path(part, is_container)
        if (index := index_of(leaf)) is not None
    ]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        # Parts of different lengths get an error of their own.
        if len(index) == len(first) and not index.equals(first) and list(index) != list(first):
            row = next(i for i, (a, b) in enumerate(zip(first, index, strict=True)) if a != b)
            raise ValueError(
                f"The pandas indexes of {first_name} and {name} differ: row {row} is "
                f"{first[row]} in one and {index[row]} in the other. Align them, as in "
                "y.loc[X.index], or pass y.to_numpy() to pair the rows by position."
            )


def require_unlabelled(value: Any, message: str = _LABELLED_HYPERPARAMETER) -> None:
    """Raise if `value` has labels: it is kept as an array, which goes by position."""
    for labels in index_of(value), column_names(value):
        if labels is not None and list(labels) != list(range(len(labels))):
            raise ValueError(message)
