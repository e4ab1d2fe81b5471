"""The base class of every kernel, and the one path from a kernel to its plan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
from jax import Array
from jax.sharding import Mesh

from kmjax._runtime.checks import checked
from kmjax._runtime.devices import spread_over
from kmjax._runtime.holding import Code, Traces
from kmjax._runtime.operations import float64_operation, operation
from kmjax._runtime.precision import HoldsCode, in_working_precision
from kmjax.data.batches import Batch, match, single
from kmjax.params.domains import POSITIVE, check_concrete, hyperparameter, require_domains, unwrap
from kmjax.params.printing import construction
from kmjax.plans.base import Plan, Traits, embed_pair
from kmjax.plans.pairwise import Pairwise

T = TypeVar("T")
# `algebra.py` fills this in, since the kernels that the operators build derive from `Kernel`.
OPERATORS: dict[str, Callable[[Any, Any], "Kernel"]] = {}
# These belong to plans. On a kernel they would never be called.
_PLAN_METHODS = "prepare", "embed", "block", "diagonal", "features", "profile", "log_profile"


class Kernel(HoldsCode):
    """A positive semi-definite function `k(s, t)` of two points, and an immutable pytree.

    A subclass declares its hyperparameters as fields and defines `evaluate(self, s, t)`. Fields
    may hold numbers, arrays, marks, functions, kernels and Equinox modules; `positive_field`
    declares one that stays above zero.
    """

    # NumPy numbers on the left of an operator defer to the kernel.
    __array_ufunc__ = None
    # Hashing by identity lets `jax.jit(k)` cache on a kernel that holds arrays.
    __hash__ = object.__hash__

    def __check_init__(self) -> None:
        cls = type(self)
        evaluates, built_in = cls.evaluate is not Kernel.evaluate, cls._plan is not Kernel._plan
        if not evaluates and not built_in:
            raise TypeError(f"{cls.__name__} must define evaluate(self, s, t).")
        ignored = [name for name in _PLAN_METHODS if callable(getattr(cls, name, None))]
        if built_in and (evaluates or ignored):
            raise TypeError(
                f"{cls.__name__} defines {'evaluate' if evaluates else ignored[0]}, which the "
                "built-in kernel that it derives from would bypass. Subclass km.Kernel, define "
                "evaluate, and hold other kernels in fields."
            )
        if evaluates:
            _hide_functions(self)
            object.__setattr__(self, "_traces", Traces(cls.evaluate))
        check_concrete(self)

    def __repr__(self) -> str:
        return construction(self)

    def __call__(self, s: Any, t: Any) -> Array:
        first = single(s)
        return _entry(self, first, match(single(t), first))

    def evaluate(self, s: Any, t: Any) -> Array:
        """The kernel at two points. Marked hyperparameters arrive as bare arrays."""
        return self(s, t)

    def _plan(self) -> Plan:
        """The evaluator of this kernel, whose marks have been stripped."""
        return Pairwise(self)

    def __add__(self, other: Any) -> "Kernel":
        return OPERATORS["+"](self, other)

    def __radd__(self, other: Any) -> "Kernel":
        return self if type(other) is int and other == 0 else OPERATORS["+"](other, self)

    def __mul__(self, other: Any) -> "Kernel":
        return OPERATORS["*"](self, other)

    def __rmul__(self, other: Any) -> "Kernel":
        return OPERATORS["*"](other, self)

    def __truediv__(self, other: Any) -> "Kernel":
        return OPERATORS["/"](self, other)

    def __rtruediv__(self, other: Any) -> "Kernel":
        return OPERATORS["/"](other, self)

    def __pow__(self, exponent: Any) -> "Kernel":
        return OPERATORS["**"](self, exponent)

    def __sub__(self, other: Any = None) -> NoReturn:
        raise ValueError(
            "Kernels cannot be subtracted or negated: the result need not be positive "
            "semi-definite. Add them with non-negative weights, or subtract Gram matrices."
        )

    __rsub__ = __neg__ = __sub__


class WithSetUp(Kernel):
    """A kernel with costly work that does not depend on the points, such as an information.

    That work runs in programs of its own, which all operations and all sizes of batch then share.
    """

    def _set_up(self) -> Kernel:
        """An equal kernel with that work done and checked. This one still has its marks."""
        raise NotImplementedError

    def _plan(self) -> Plan:
        return plan_of(self._set_up())


def positive_field(**options: Any) -> Any:
    """A field of a `Kernel` subclass for a number or array that must stay above zero.

    It is checked, `fit` keeps it positive, and it takes marks. `options` are those of
    `dataclasses.field`, as in `width: jax.Array = km.positive_field(default=1.0)`.
    """
    return hyperparameter(POSITIVE, **options)


def _hide_functions(k: Kernel) -> None:
    """Take the functions in a user's fields out of the leaves, where `jax.jit` refuses them."""
    for field in dataclasses.fields(k):
        value = getattr(k, field.name)
        if not field.metadata.get("static") and any(map(callable, jax.tree.leaves(value))):
            hidden = jax.tree.map(lambda x: Code(x) if callable(x) else x, value)
            object.__setattr__(k, field.name, hidden)


def as_kernel(k: Any) -> Kernel:
    """`k`, checked to be a kernel."""
    if isinstance(k, Kernel):
        return k
    if isinstance(k, type) and issubclass(k, Kernel):
        raise TypeError(f"Expected a kernel, got the class. Call it: {k.__name__}(...).")
    raise TypeError(
        f"Expected a kernel, got {type(k).__name__}. The kernel is the first argument; to make "
        "one of your own, subclass km.Kernel."
    )


def replace_all(tree: T, kind: type, fn: Callable[[Any], Any]) -> T:
    """`tree` with `fn(node)` in place of each outermost node of this kind."""
    is_one = lambda x: isinstance(x, kind)
    return jax.tree.map(lambda x: fn(x) if is_one(x) else x, tree, is_leaf=is_one)


def set_up(tree: T) -> T:
    """`tree` with the set-up work of its kernels done."""
    return replace_all(tree, WithSetUp, lambda k: k._set_up())


def plan_of(k: Kernel) -> Plan:
    """The plan of `k`, whose hyperparameters are checked. Call it inside an operation."""
    require_domains(k)
    return in_working_precision(unwrap(k))._plan()


def on_plans(fn: Callable[..., T], *, float64: bool = False) -> Callable[..., T]:
    """An operation that is called with kernels, and hands `fn` their plans.

    The set-up work of the kernels runs first. A keyword `mesh` spreads all work over its devices.
    """

    @functools.wraps(fn)
    def with_plans(*args: Any) -> T:
        return fn(*replace_all(args, Kernel, plan_of))

    compiled = (float64_operation if float64 else operation)(with_plans)

    @checked
    def call(*args: Any, mesh: Mesh | None = None) -> T:
        with spread_over(mesh):
            return compiled(*set_up(args))

    return functools.wraps(fn)(call)


def on_float64_plans(fn: Callable[..., T]) -> Callable[..., T]:
    """`on_plans` with float64 as the working precision."""
    return on_plans(fn, float64=True)


def traits_of(k: Kernel) -> Traits:
    """The traits of `k`, found without computing anything. Use only those that are no arrays."""
    found = []
    inspect = on_plans(lambda plan: found.append(plan.traits))
    jax.eval_shape(lambda: inspect(k))
    return found[0]


@on_plans
def _entry(plan: Plan, X: Batch, Y: Batch) -> Array:
    return plan.block(*embed_pair(plan, X, Y))[0, 0]
