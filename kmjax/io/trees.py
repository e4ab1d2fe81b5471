"""`save` and `load`: one walk that names the numbers of a tree, and one that puts them back."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.holding import (
    Derived,
    Encoded,
    Function,
    Pinned,
    PyTree,
    Static,
    decode,
    is_key,
)
from kmjax._runtime.precision import USE_X64, Wide, as_leaf, float_type, to_device
from kmjax._runtime.slots import with_traces
from kmjax._storage.archive import Archive, Facts, FilePath, mismatch
from kmjax._storage.forms import OwnForm, get_each, put_each
from kmjax._storage.points import as_json
from kmjax._storage.tables import TABLE
from kmjax.data.fields import Retyped, Unusable
from kmjax.density.source import Source
from kmjax.fisher.stored_kernel import READY_FISHER
from kmjax.gp.regression import Posterior
from kmjax.gp.stored import restore_posterior, store_posterior
from kmjax.kernel import Kernel
from kmjax.kernels.seals import Seal, sealed
from kmjax.kernels.stored import CHANGE_POINT, FROZEN
from kmjax.likelihood.priors import Prior
from kmjax.likelihood.stored import PLACED
from kmjax.ops.stored import NYSTROM
from kmjax.params.domains import Mark

_ROOT = "tree"
# These fields say how a value was given, and not what it is.
_NO_SETTINGS = {"in_float64", "dim"}
# These nodes only say how their one child is treated, so they add nothing to its name.
_WRAPPERS = Mark | Wide | Retyped
POSTERIOR = OwnForm(
    Posterior,
    store_posterior,
    restore_posterior,
    lambda archive, name, _: archive.facts(name).get("type") == "Posterior",
)
# A name may hold several of these, one inside the other, in this order.
_OWN_FORMS = POSTERIOR, FROZEN, PLACED, READY_FISHER, NYSTROM, CHANGE_POINT, TABLE


def save(path: FilePath, tree: PyTree) -> None:
    """Write the numbers of a kernel, a frozen kernel, a posterior or any pytree of them to a file.

    The file is an npz archive, and holds no functions. It is replaced in one step.
    """
    if isinstance(tree, str):
        raise TypeError("The order is km.save(path, tree).")
    archive = Archive()
    _put(archive, _ROOT, tree)
    archive.write(path)


def load(path: FilePath, like: PyTree) -> PyTree:
    """What `save` wrote. No code in the file runs, and no information is computed again.

    `like` supplies the functions, the marks and the structure, and its numbers are replaced. For a
    frozen kernel it may be the kernel before `freeze`, and for a posterior its kernel.
    """
    archive = Archive.read(path)
    tree = _get(archive, _ROOT, like)
    if archive.unread:
        mismatch(f"the file has {min(archive.unread)}, which like lacks")
    return tree


def _children(node: Any) -> tuple[dict[str | None, Any], Any]:
    """The children of a node by their labels, and the structure that holds them."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    label = lambda key: jax.tree_util.keystr(key, simple=True)
    return {None if isinstance(node, _WRAPPERS) else label(key): x for key, x in pairs}, structure


def _setting(x: Any) -> Any:
    """A value that is no array as JSON holds it, or `NotImplemented` if it cannot."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type | eqx.Module):
        x = tuple(getattr(x, field.name) for field in dataclasses.fields(x))
    if type(x) is tuple:
        items = list(map(_setting, x))
        return NotImplemented if NotImplemented in items else items
    return as_json(x) if isinstance(x, str | int | float | None) else NotImplemented


def _facts(node: Any) -> Facts:
    """What `like` must share with the saved node: its type, and the settings that are no arrays."""
    if isinstance(node, Static):
        facts = {"value": node.value}
    elif isinstance(node, Kernel | Source | Prior) and not type(node).__name__.startswith("_"):
        facts = {
            field.name: value
            for field in dataclasses.fields(node)
            for value in [getattr(node, field.name)]
            if field.metadata.get("static") or not (value is None or jax.tree.leaves(value))
            if field.name not in _NO_SETTINGS
        } | {"type": type(node).__name__}
    else:
        return {}
    settings = {name: _setting(value) for name, value in facts.items()}
    return {name: value for name, value in settings.items() if value is not NotImplemented}


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float, complex) or hasattr(x, "dtype")


def _put(archive: Archive, name: str, node: Any) -> None:
    if form := next((form for form in _OWN_FORMS if isinstance(node, form.cls)), None):
        form.put(archive, name, node, _put)
    elif isinstance(node, Function):
        _put(archive, name, node.value)
    elif isinstance(node, Pinned | Encoded):
        archive.put(name, decode(node))
    elif jax.tree_util.all_leaves([node]):
        if hasattr(node, "__array__") and not eqx.is_array(node):
            raise TypeError(
                f"km.save stores arrays, but {name} is a {type(node).__name__}. Convert it."
            )
        archive.put(name, node if _is_number(node) else None)
    elif not isinstance(node, Unusable | Seal | Derived):
        if facts := _facts(node):
            archive.note(name, **facts)
        put_each(archive, name, _children(node)[0], _put)


def _get(archive: Archive, name: str, like: Any) -> Any:
    node = _get_node(archive, name, like)
    # The pinned arrays are now those of the file.
    has_seal = isinstance(node, Kernel) and isinstance(vars(node).get("seal"), Seal)
    return sealed(node) if has_seal else node


def _get_node(archive: Archive, name: str, like: Any) -> Any:
    for form in _OWN_FORMS:
        is_own = isinstance(like, form.cls)
        if form.is_stored(archive, name, like) if form.is_stored else is_own:
            return form.get(archive, name, like, _get)
        if is_own:
            mismatch(f"{name} is a {type(like).__name__} in like, but not in the file")
    if isinstance(like, Function):
        return with_traces(Function(_get(archive, name, like.value)), like._traces)
    if isinstance(like, Derived):
        return None
    if not isinstance(like, _WRAPPERS):
        archive.require_facts(name, **{"type": None} | _facts(like))
    if isinstance(like, Pinned | Encoded):
        return Pinned(_array(archive, name, decode(like)))
    if jax.tree_util.all_leaves([like]):
        return _leaf(archive, name, like) if _is_number(like) else like
    if isinstance(like, Unusable | Seal):
        return like
    children, structure = _children(like)
    return jax.tree.unflatten(structure, get_each(archive, name, children, _get))


def _array(archive: Archive, name: str, like: Any) -> Any:
    """The stored array, checked against `like`. It is a key or a float if that is one."""
    array = archive.get(name)
    shape = jax.eval_shape(jax.random.key_data, like).shape if is_key(like) else np.shape(like)
    if array.shape != shape:
        mismatch(f"{name} has shape {array.shape} in the file, but {shape} in like")
    if is_key(like):
        return jax.random.wrap_key_data(to_device(array), impl=jax.random.key_impl(like))
    return (
        array.astype(float) if eqx.is_inexact_array(like) and array.dtype.kind in "biu" else array
    )


def _whole(name: str, array: np.ndarray) -> jax.Array:
    """Stored integers or booleans on the device, where they may have fewer bits."""
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and (lost := array[narrow != array]).size:
        raise ValueError(f"{name} holds {lost[0]}, which {narrow.dtype} cannot. {USE_X64}.")
    return jnp.asarray(narrow)


def _leaf(archive: Archive, name: str, like: Any) -> Any:
    """The stored leaf, as the kind of number or array that `like` is."""
    array = _array(archive, name, like)
    if is_key(like) or isinstance(like, np.ndarray):
        return array
    if isinstance(like, np.generic):
        return array[()]
    if not hasattr(like, "dtype"):
        return array.item()
    if array.dtype.kind != "f":
        return _whole(name, array)
    is_special = jnp.issubdtype(like.dtype, jnp.floating) and like.dtype != float_type()
    return to_device(array.astype(like.dtype)) if is_special else as_leaf(array)
