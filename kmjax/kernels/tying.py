"""Kernels whose hyperparameters are a function of other parameters."""

from collections.abc import Callable
from typing import Any

import jax

from kmjax._runtime.holding import Encoded, Held, Pinned, Static, pin_function, release
from kmjax._runtime.precision import in_working_precision
from kmjax.data.labels import require_unlabelled
from kmjax.kernel import Kernel, WithSetUp, plan_of, replace_all
from kmjax.params.domains import parameters, reference, require_domains, unwrap
from kmjax.params.printing import call
from kmjax.plans.base import Plan


class Tied(WithSetUp):
    """The kernel `build(params)`, built afresh in every operation."""

    params: Held
    build: Held = reference()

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

    def _set_up(self) -> Kernel:
        # `build` runs inside the compiled code, since it may make new functions on each call.
        return self

    def _plan(self) -> Plan:
        return plan_of(self.kernel)


def _release_outside_kernels(tree: Held) -> Any:
    is_whole = lambda x: isinstance(x, Kernel | Static | Encoded | Pinned)
    leaf = lambda x: x if isinstance(x, Kernel) else in_working_precision(release(x))
    return jax.tree.map(leaf, tree, is_leaf=is_whole)


def untied(k: Kernel) -> Kernel:
    """`k` with every tie in it replaced by the kernel that it builds."""

    def resolve(tied: Tied) -> Kernel:
        require_domains(tied)
        return untied(tied.kernel)

    return replace_all(k, Tied, resolve)


def tie(build: Callable[[Any], Kernel], params: Any) -> Kernel:
    """The kernel `build(params)`, with `params` as its only hyperparameters.

    Use it to share one value between parts of a kernel, or to learn what is otherwise reference
    data, such as a prior. `params` is any pytree and takes marks; `build` gets bare arrays.
    """
    for leaf in jax.tree.leaves(params):
        require_unlabelled(leaf)
    return Tied(parameters(params), pin_function(build, "build"))
