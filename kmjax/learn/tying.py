"""Kernels whose hyperparameters are a function of other parameters."""

from collections.abc import Callable
from typing import Any

import jax

from kmjax.core.holding import Encoded, Static, hold_function, release
from kmjax.core.kernel import Kernel, ready
from kmjax.core.parameters import parameters, reference, unwrap
from kmjax.core.printing import call


class Tied(Kernel):
    """The kernel `build(params)`, built afresh in every operation."""

    params: Any
    build: Any = reference()

    def __repr__(self) -> str:
        return call("tie", self.build, self.params)

    @property
    def kernel(self) -> Kernel:
        """The kernel at the present `params`."""
        build, params = _release_outside_kernels(unwrap((self.build, self.params)))
        built = build(params)
        if not isinstance(built, Kernel):
            raise TypeError(f"tie's build must return a kernel, got {type(built).__name__}.")
        return built

    def prepare(self) -> Kernel:
        return ready(self.kernel)

    @property
    def finite(self) -> bool:
        return self.kernel.finite


def _release_outside_kernels(tree: Any) -> Any:
    is_whole = lambda x: isinstance(x, Kernel | Static | Encoded)
    leaf = lambda x: x if isinstance(x, Kernel) else release(x)
    return jax.tree.map(leaf, tree, is_leaf=is_whole)


def tie(build: Callable[[Any], Kernel], params: Any) -> Kernel:
    """The kernel `build(params)`, with `params` as its only hyperparameters.

    Use it to share one value between parts of a kernel, or to learn what is otherwise reference
    data, such as a prior. `params` is any pytree and takes marks; `build` gets bare arrays.
    """
    return Tied(parameters(params), hold_function(build, "build"))
