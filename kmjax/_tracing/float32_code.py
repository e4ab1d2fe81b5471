"""Code that can be traced in the float64 work of a float32 program, and yet needs float32.

JAX rounds the result of a callback to the precision of the whole program, and then refuses it. It
traces a derivative rule only when it needs the rule, so that an error in one comes too late.
"""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from kmjax._runtime.fingerprints import is_library_file
from kmjax._tracing.comparisons import is_users_step
from kmjax._tracing.programs import bind, equations

# The name under which a trace holds the steps of such code.
SCOPE = "kmjax_float32"


def _calls_back(step: Any) -> bool:
    """Whether a step asks Python for 64-bit numbers. That of `equinox.error_if` only raises."""
    if step.primitive.name not in ("pure_callback", "io_callback"):
        return False
    module = getattr(step.params["callback"].callback_func, "__module__", None)
    return module != "equinox._errors" and any(x.aval.dtype.itemsize >= 8 for x in step.outvars)


def _splits_bits(step: Any) -> bool:
    """Whether the user reads a float64 as smaller integers, which gives more of them than meant."""
    if step.primitive.name != "bitcast_convert_type" or step.invars[0].aval.dtype != np.float64:
        return False
    return step.outvars[0].aval.dtype.itemsize < 8 and is_users_step(step)


def _has_users_rule(step: JaxprEqn) -> bool:
    if step.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False
    places = [getattr(x, "debug_info", None) for x in step.params.values()]
    files = [place.func_filename for place in places if place]
    return not all(map(is_library_file, filter(None, files)))


def _rule_fails(step: Any) -> bool:
    """Whether the derivative rule of a step calls back, or is tied to float32."""
    closed = step.params["num_consts"]

    def pulled_back(*arrays: Array) -> Any:
        call = lambda *free: bind(step, [*arrays[:closed], *free])
        results, pull = eqx.filter_vjp(call, *arrays[closed:])
        return pull(eqx.filter(results, eqx.is_inexact_array))

    try:
        program = jax.make_jaxpr(pulled_back)(*(x.aval for x in step.invars))
    except Exception as error:
        # A rule may also fail for another reason, which matters only if its derivative is taken.
        return "float32" in str(error)
    singles = lambda avals: sum(x.dtype == np.float32 for x in avals)
    is_narrowed = singles(program.out_avals) > singles(program.in_avals[closed:])
    return is_narrowed or any(map(_calls_back, equations(program.jaxpr)))


def needs_float32(jaxpr: Jaxpr, sampler: bool) -> bool:
    """Whether a function that has been traced in float64 must still run in float32."""
    draws = lambda step: step.primitive.name == "random_bits" and not sampler
    return any(
        draws(x) or _calls_back(x) or _splits_bits(x) or (_has_users_rule(x) and _rule_fails(x))
        for x in equations(jaxpr)
    )


def runs_in_float32(steps: Iterable[JaxprEqn]) -> bool:
    """Whether any of these steps belongs to a function whose points were narrowed for it."""
    return any(SCOPE in str(step.source_info.name_stack) for step in steps)
