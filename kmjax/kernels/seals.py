"""The leaf by which a kernel notices a checkpoint of another kernel.

Orbax and Equinox store leaves alone, and take pinned arrays from the template. So a kernel that is
defined by such arrays has their checksum as a leaf, and refuses to be rebuilt around another.
"""

import dataclasses
import zlib
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from kmjax._runtime.holding import Pinned, is_key
from kmjax._runtime.precision import float_type, to_device
from kmjax._runtime.transforms import is_traced
from kmjax.params.domains import Domain

K = TypeVar("K")
_BITS = 24


@jax.tree_util.register_pytree_with_keys_class
class Seal:
    """A checksum, once as the leaf `code` and once pinned, as `expected`.

    A bit is whether an entry differs from the first, which survives weight decay and any other map
    of each entry. The bits come twice. So a leaf that holds gradients or noise is no checksum.
    """

    def __init__(self, code: Any, expected: Any):
        self.code, self.expected = code, expected

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in vars(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Seal":
        code, expected = children
        is_concrete = eqx.is_inexact_array(code) and not is_traced(code)
        if is_concrete and isinstance(expected, Pinned) and code.shape == expected.array.shape:
            first, second = (entries := np.asarray(code)) != entries[0, 0]
            is_checksum = first.any() and not first[0] and (first == second).all()
            if is_checksum and (first != np.asarray(expected.array)[0]).any():
                raise ValueError(
                    "These leaves belong to another kernel. A frozen kernel, nystrom, "
                    "random_features and project hold numbers that are no leaves, which a "
                    "checkpoint of leaves lacks. Use km.save and km.load, or build the template "
                    "from the very same values, points and keys."
                )
        return cls(code, expected)


def seal_field() -> Any:
    """The field `seal` of a kernel, which `sealed` fills."""
    domain = Domain(trained="never", is_internal=True)
    return eqx.field(default=None, repr=False, metadata={"domain": domain})


def sealed(k: K) -> K:
    """`k`, with the checksum of all its pinned arrays as its `seal`."""
    is_whole = lambda x: isinstance(x, Pinned | Seal)
    pinned = [x.array for x in jax.tree.leaves(k, is_whole) if isinstance(x, Pinned)]
    checksum = 0
    with jax.ensure_compile_time_eval():
        for array in pinned:
            numbers = np.ascontiguousarray(jax.random.key_data(array) if is_key(array) else array)
            checksum = zlib.crc32(numbers.reshape(-1).view(np.uint8).data, checksum)
    bits = np.array([[0, 1, *((checksum >> i) & 1 for i in range(_BITS))]] * 2, bool)
    seal = Seal(to_device((1 + bits).astype(float_type())), Pinned(bits))
    return dataclasses.replace(k, seal=seal if pinned else None)  # type: ignore[type-var]
