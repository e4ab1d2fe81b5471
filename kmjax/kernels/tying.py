"""Kernels whose hyperparameters are a function of other parameters."""

from collections.abc import Callable
from typing import Any

import jax

from kmjax._runtime.holding import (
    Derived,
    Encoded,
    Function,
    Held,
    Pinned,
    Static,
    pin_function,
    release,
)
from kmjax._runtime.precision import in_working_precision, is_single
from kmjax._runtime.transforms import is_traced
from kmjax.data.labels import require_unlabelled
from kmjax.kernel import Kernel, WithSetUp, plan_of, replace_all, set_up
from kmjax.kernels.digits import fine_values, with_digits_from
from kmjax.params.domains import parameters, reference, require_domains, unwrap
from kmjax.params.printing import call
from kmjax.plans.base import Plan


class Tied(WithSetUp):
    """The kernel `build(params)`, which is `built` afresh whenever it is set up."""

    params: Held
    build: Held = reference()
    built: Derived | None = None

    def __repr__(self) -> str:
        return call("tie", self.build, self.params)

    @property
    def kernel(self) -> Kernel:
        """The kernel at the present `params`."""
        build, params = _release_outside_kernels(unwrap((self.build.value, self.params)))
        built = build(params)
        if not isinstance(built, Kernel):
            raise TypeError(f"tie's build must return a kernel, got {type(built).__name__}.")
        return built

    def _resolved(self) -> Kernel:
        """`kernel` without ties. A period or a location takes its last digits from float64."""
        if self.built is not None:
            return self.built.value
        require_domains(self)
        kernel = untied(self.kernel)
        if not is_single() or is_traced(self.params) or not list(fine_values([kernel])):
            return kernel
        with jax.ensure_compile_time_eval():
            kernel = untied(self.kernel)
            with jax.enable_x64(True):
                wide = untied(self.kernel)
        return with_digits_from([kernel], [wide])[0]

    def _set_up(self) -> Kernel:
        return Tied(self.params, self.build, Derived(set_up(self._resolved())))

    def _plan(self) -> Plan:
        return plan_of(self._resolved())


def _release_outside_kernels(tree: Held) -> Any:
    is_whole = lambda x: isinstance(x, Kernel | Function | Static | Encoded | Pinned)
    leaf = lambda x: x if isinstance(x, Kernel) else in_working_precision(release(x))
    return jax.tree.map(leaf, tree, is_leaf=is_whole)


def untied(k: Kernel) -> Kernel:
    """`k` with every tie in it replaced by the kernel that it builds."""
    return replace_all(k, Tied, Tied._resolved)


def tie(build: Callable[[Any], Kernel], params: Any) -> Kernel:
    """The kernel `build(params)`, with `params` as its only hyperparameters.

    Use it to share one value between parts of a kernel, or to learn what is otherwise reference
    data, such as a prior. `params` is any pytree and takes marks; `build` gets bare arrays.
    """
    for leaf in jax.tree.leaves(params):
        require_unlabelled(leaf)
    return Tied(parameters(params), pin_function(build, "build"))
