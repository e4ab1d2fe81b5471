"""`save` and `load`: one walk that names the numbers of a tree, and one that puts them back."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.holding import Encoded, Pinned, PyTree, Static, decode, is_key
from kmjax._runtime.precision import Wide, float_type, rounded, to_device, with_all_digits
from kmjax._storage.archive import Archive, Facts, FilePath, mismatch
from kmjax._storage.points import as_json
from kmjax.data.fields import Retyped, Table, Unusable
from kmjax.density.model import Model
from kmjax.density.source import Source
from kmjax.fisher.kernel import Fisher, ReadyFisher, problem_of
from kmjax.fisher.problem import Problem
from kmjax.fisher.stored import get_information, put_information
from kmjax.gp.regression import Posterior
from kmjax.gp.stored import get_posterior, put_fit
from kmjax.kernel import Kernel
from kmjax.kernels.freezing import Frozen, snapshot
from kmjax.kernels.processes import ChangePoint, change_point
from kmjax.kernels.tying import untied
from kmjax.likelihood.priors import Density, Placed, Prior
from kmjax.likelihood.stored import get_prior, put_prior
from kmjax.ops.approximations import Nystrom
from kmjax.params.domains import Mark

_ROOT = "tree"
# These fields say how a value was given, and not what it is.
_NO_SETTINGS = {"in_float64", "dim"}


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


class _Parts(NamedTuple):
    """The children of a node by their stored names, and how to build the node from others."""

    children: dict[str, Any]
    build: Callable[[list[Any]], Any]


def _segment(label: Any) -> str:
    return "/" + quote(str(label), safe=" ")


def _parts(node: Any) -> _Parts:
    children: dict[str, Any]
    if isinstance(node, Table):
        columns = dict(zip(map(_segment, node.names), node.columns, strict=True))
        return _Parts(columns, lambda new: Table.of_columns(new, node.names, node.is_nested))
    if isinstance(node, ChangePoint):
        children = {"/before": node.before, "/after": node.after}
        children |= {"/location": node.exact_location(), "/width": node.width}
        return _Parts(children, lambda new: change_point(*new, column=node.column))
    if isinstance(node, ReadyFisher):
        problem = node.problem.value
        children = {
            "/theta": problem.model.theta,
            "/information": problem.source,
            "/log_density": problem.model.log_density,
            "/damping": problem.given_damping,
        }
        settings = problem.structure, problem.normalized
        rebuilt = lambda new: Problem(
            Model(new[2], new[0], problem.model.freedoms), new[1], new[3], *settings
        )
        return _Parts(children, lambda new: ReadyFisher(Wide(rebuilt(new)), node.information))
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    # These nodes only say how their value is treated, so they add nothing to the name.
    name = lambda key: _segment(jax.tree_util.keystr(key, simple=True))
    children = {"" if isinstance(node, Mark | Wide | Retyped) else name(key): x for key, x in pairs}
    return _Parts(children, lambda new: jax.tree.unflatten(structure, new))


def _is_setting(x: Any) -> bool:
    return all(map(_is_setting, x)) if type(x) is tuple else isinstance(x, str | int | float)


def _facts(node: Any) -> Facts:
    """What `like` must share with the saved node: its type, and the settings that are no arrays."""
    if isinstance(node, ReadyFisher):
        problem = node.problem.value
        return {"type": "Fisher", "structure": problem.structure, "normalized": problem.normalized}
    if isinstance(node, Static):
        return {"value": as_json(node.value)} if _is_setting(node.value) else {}
    if not isinstance(node, Kernel | Source | Prior) or type(node).__name__.startswith("_"):
        return {}
    fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    static = {field.name for field in dataclasses.fields(node) if field.metadata.get("static")}
    settings = {
        name: as_json(value)
        for name, value in fields.items()
        if _is_setting(value) and (name in static or not jax.tree.leaves(value))
        if name not in _NO_SETTINGS
    }
    return settings | {"type": type(node).__name__}


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float, complex) or hasattr(x, "dtype")


def _put(archive: Archive, name: str, node: Any) -> None:
    if isinstance(node, Frozen):
        archive.note(name, frozen=True)
        _put(archive, name, node.kernel)
    elif isinstance(node, Posterior):
        _put(archive, f"{name}/kernel", node.kernel)
        put_fit(archive, name, node)
    elif isinstance(node, Placed):
        archive.note(name, placed=True)
        put_prior(archive, name, node)
    elif isinstance(node, Pinned | Encoded):
        archive.put(name, decode(node))
    elif jax.tree_util.all_leaves([node]):
        if hasattr(node, "__array__") and not eqx.is_array(node):
            raise TypeError(
                f"km.save stores arrays, but {name} is a {type(node).__name__}. Convert it."
            )
        archive.put(name, node if _is_number(node) else None)
    elif not isinstance(node, Unusable):
        if facts := _facts(node):
            archive.note(name, **facts)
        for segment, child in _parts(node).children.items():
            _put(archive, name + segment, child)
        if isinstance(node, ReadyFisher):
            put_information(archive, name, node.information)


def _get(archive: Archive, name: str, like: Any) -> Any:
    facts = archive.facts(name)
    if facts.get("type") == "Posterior":
        like = like.kernel.value if isinstance(like, Posterior) else like
        if not isinstance(like, Kernel):
            mismatch(f"{name} is a posterior in the file, but like has {type(like).__name__}")
        return get_posterior(archive, name, _get(archive, f"{name}/kernel", like))
    if facts.get("frozen") and isinstance(like, Kernel):
        like = untied(like)
        while isinstance(like, Frozen):
            like = like.kernel
        return snapshot(_get_node(archive, name, like))
    if facts.get("placed") and isinstance(like, Density | Placed):
        return get_prior(archive, name)
    return _get_node(archive, name, like)


def _get_node(archive: Archive, name: str, like: Any) -> Any:
    saved, own = archive.facts(name), _facts(like)
    if isinstance(like, Frozen | Posterior | Placed):
        mismatch(f"{name} is a {type(like).__name__} in like, but not in the file")
    for fact in ["type", *(own.keys() & saved.keys())]:
        if saved.get(fact) != own.get(fact) and not isinstance(like, Mark | Wide | Retyped):
            mismatch(
                f"{name} has {fact} {saved.get(fact)} in the file, but {own.get(fact)} in like"
            )
    if isinstance(like, Pinned | Encoded):
        return Pinned(_array(archive, name, decode(like)))
    if jax.tree_util.all_leaves([like]):
        return _leaf(archive, name, like) if _is_number(like) else like
    if isinstance(like, Unusable):
        return like
    if (
        isinstance(like, Nystrom)
        and (whitener := archive.arrays.get(f"{name}/whitener")) is not None
    ):
        like = dataclasses.replace(like, whitener=Wide(to_device(whitener)))
    children, build = _parts(like)
    node = build([_get(archive, name + segment, child) for segment, child in children.items()])
    if isinstance(node, Fisher | ReadyFisher) and archive.facts(f"{name}/metric"):
        problem = problem_of(node)
        problem = problem if problem.is_large else jax.tree.map(with_all_digits, problem)
        return ReadyFisher(Wide(problem), get_information(archive, name, problem.model))
    return node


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


def _leaf(archive: Archive, name: str, like: Any) -> Any:
    """The stored leaf, as the kind of number or array that `like` is."""
    array = _array(archive, name, like)
    if is_key(like) or isinstance(like, np.ndarray | np.generic):
        return array
    if not hasattr(like, "dtype"):
        return array.item()
    if array.dtype.kind != "f":
        return jnp.asarray(array)
    is_special = jnp.issubdtype(like.dtype, jnp.floating) and like.dtype != float_type()
    return to_device(array.astype(like.dtype)) if is_special else rounded(array)
