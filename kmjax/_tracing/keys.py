"""A key for what a traced program computes, so that equal traces share their compiled code."""

import weakref
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal

from kmjax._runtime.holding import is_key
from kmjax._tracing.programs import bind, file_within, is_operation, opened

# The parameters that are data in a step with a derivative rule. The rest are new in each trace.
_BESIDE_RULES = "call_jaxpr", "num_consts", "symbolic_zeros"
# JAX gives the very same program at each call of a function of its own, so that is read only once.
_readings_of_jax: weakref.WeakKeyDictionary[Any, dict[bool, "Reading"]] = (
    weakref.WeakKeyDictionary()
)


class Reading:
    """One pass over a program and the programs inside it.

    Attributes:
        key: equal only for programs that compute the same from their constants and their inputs.
        steps: all the steps, with those of first derivative rules and without kmjax's operations.
        has_float32_rule: whether a derivative rule demands float32, or gives it for float64.
    """

    def __init__(self, program: Any, with_rules: bool = True):
        self.steps: list[Any] = []
        self.has_float32_rule = False
        self._readings: dict[Any, dict[bool, Reading]] = {}
        self.key = self._of_jaxpr(opened(program)[0], with_rules)

    def _of_jaxpr(self, jaxpr: Any, with_rules: bool) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: i for i, var in enumerate(inputs)}
        name = lambda x: (x.aval, _of_array(x.val)) if isinstance(x, Literal) else numbers[x]
        key: list[Hashable] = [tuple(var.aval for var in inputs)]
        for step in jaxpr.eqns:
            operands = tuple(map(name, step.invars))
            key.append((step.primitive, operands, self._of_step(step, with_rules)))
            numbers |= {var: len(numbers) + i for i, var in enumerate(step.outvars)}
        return *key, tuple(map(name, jaxpr.outvars))

    def _of_step(self, step: Any, with_rules: bool) -> Hashable:
        if is_operation(step):
            # JAX gives the very same program for as long as the operation's own key is the same.
            return step.params["jaxpr"]
        self.steps.append(step)
        if step.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
            return self._of_value(step.params, with_rules)
        data = self._of_value([step.params[name] for name in _BESIDE_RULES], with_rules=False)
        return data, self._of_rule(step) if with_rules else None

    def _of_rule(self, step: Any) -> Hashable:
        """JAX traces a derivative rule only when it is needed, so this takes a derivative."""
        closed, rule = step.params["num_consts"], step.params.get("jvp_jaxpr_fun")
        file = file_within(step.params["call_jaxpr"], "jax")
        if rule and file and file == file_within(rule, "jax"):
            # JAX's rule for a function of its own cannot change.
            return rule.debug_info.func_src_info

        def derivative(*arrays: Array) -> Any:
            call = lambda *free: bind(step, [*arrays[:closed], *free])
            if step.primitive.name == "custom_jvp_call":
                free = arrays[closed:]
                return eqx.filter_jvp(call, free, eqx.filter(free, eqx.is_inexact_array))
            results, pull = eqx.filter_vjp(call, *arrays[closed:])
            return pull(eqx.filter(results, eqx.is_inexact_array))

        try:
            program = jax.make_jaxpr(derivative)(*(x.aval for x in step.invars))
        except Exception as error:
            # An error of another kind matters only if the derivative is taken.
            self.has_float32_rule |= "float32" in str(error)
            return repr(error)
        is_single = lambda avals: any(x.dtype == np.float32 for x in avals)
        self.has_float32_rule |= is_single(program.out_avals) and not is_single(program.in_avals)
        return self._of_value(program, with_rules=False)

    def _of_value(self, x: Any, with_rules: bool) -> Hashable:
        if hasattr(x, "eqns"):
            readings = _readings_of_jax if file_within(x, "jax") else self._readings
            if with_rules not in (known := readings.setdefault(x, {})):
                known[with_rules] = Reading(x, with_rules)
            inner = known[with_rules]
            self.steps += inner.steps
            self.has_float32_rule |= inner.has_float32_rule
            return inner.key, *map(_of_array, opened(x)[1])
        if isinstance(x, dict):
            return self._of_value(list(x.items()), with_rules)
        if isinstance(x, list | tuple):
            return tuple(self._of_value(item, with_rules) for item in x)
        if eqx.is_array(x):
            return _of_array(x)
        # What cannot be compared makes the key unlike any other.
        return x if isinstance(x, Hashable) else object()


def _of_array(x: Any) -> Hashable:
    if isinstance(x, jax.core.Tracer):
        return object()
    with jax.ensure_compile_time_eval():
        array = np.asarray(jax.random.key_data(x) if is_key(x) else x)
    return array.dtype, array.shape, array.tobytes()
