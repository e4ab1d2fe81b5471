"""Kernels whose hyperparameters are a function of other parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from kmjax._runtime.holding import Encoded, Held, Pinned, Static, decode, pin_function, release
from kmjax._runtime.precision import Wide, in_working_precision, is_single, with_all_digits
from kmjax._runtime.transforms import detached, is_traced
from kmjax.data.fields import Unusable
from kmjax.data.labels import require_unlabelled
from kmjax.kernel import Kernel, WithSetUp, plan_of, replace_all
from kmjax.kernels.digits import fine_values, with_digits_from
from kmjax.params.domains import parameters, reference, require_domains, unwrap
from kmjax.params.printing import call
from kmjax.plans.base import Plan


class Tied(WithSetUp):
    """The kernel `build(params)`, built afresh in every operation.

    `wide` holds the leaves of `params` in float64, once a float32 program has set the kernel up.
    """

    params: Held
    build: Held = reference()
    wide: Unusable | None = reference(default=None)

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
        if not is_single() or is_traced(self.params):
            return self
        wide = Wide([with_all_digits(x) for x in jax.tree.leaves(decode(self.params))])
        return dataclasses.replace(self, wide=Unusable(wide, "Files hold params themselves."))

    def _resolved(self) -> Kernel:
        """`kernel` without ties. A period or a location takes its last digits from float64."""
        kernel = untied(self.kernel)
        if self.wide is None or not is_single():
            return kernel
        params = jax.tree.unflatten(jax.tree.structure(decode(self.params)), self.wide.rows.value)
        again = Tied(*detached((params, self.build)))
        return with_digits_from(kernel, lambda: fine_values(untied(again.kernel)))

    def _plan(self) -> Plan:
        return plan_of(self._resolved())


def _release_outside_kernels(tree: Held) -> Any:
    is_whole = lambda x: isinstance(x, Kernel | Static | Encoded | Pinned)
    leaf = lambda x: x if isinstance(x, Kernel) else in_working_precision(release(x))
    return jax.tree.map(leaf, tree, is_leaf=is_whole)


def untied(k: Kernel) -> Kernel:
    """`k` with every tie in it replaced by the kernel that it builds."""

    def resolve(tied: Tied) -> Kernel:
        require_domains(tied)
        return tied._resolved()

    return replace_all(k, Tied, resolve)


def tie(build: Callable[[Any], Kernel], params: Any) -> Kernel:
    """The kernel `build(params)`, with `params` as its only hyperparameters.

    Use it to share one value between parts of a kernel, or to learn what is otherwise reference
    data, such as a prior. `params` is any pytree and takes marks; `build` gets bare arrays.
    """
    for leaf in jax.tree.leaves(params):
        require_unlabelled(leaf)
    return Tied(parameters(params), pin_function(build, "build"))
