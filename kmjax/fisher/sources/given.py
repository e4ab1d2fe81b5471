"""An information that the user gives, in place of points to average over."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.holding import Function, Held, pin, pin_function, release
from kmjax._runtime.operations import operation
from kmjax._tracing.calling import apply
from kmjax.data.labels import require_unlabelled
from kmjax.density.model import Model
from kmjax.density.source import Source
from kmjax.params.domains import is_numbers, reference, unwrap
from kmjax.params.printing import call
from kmjax.params.tangents import free_directions

_LABELLED = (
    "Known goes by position, so these labels would be ignored. Put the entries in the order of "
    "theta, in which a dict's keys are sorted, and drop the labels with .to_numpy()."
)


class Given(Source):
    """A source that makes no claim about the model."""

    @property
    def has_all_digits(self) -> bool:
        """Whether the value is known never to have been rounded to float32."""
        return False

    def resolve(self, model: Model) -> Array:
        """The (P, P) matrix, the (P,) diagonal, or one number for all of the diagonal."""
        raise NotImplementedError

    def is_matrix(self, model: Model) -> bool:
        """Whether `resolve` gives a matrix, found without computing it."""
        return jax.eval_shape(lambda: _resolve(self, model)).ndim == 2


_resolve = operation(lambda source, model: source.resolve(model))


class Identity(Given):
    """The identity in place of the information: the kernel is the product of the raw scores."""

    def resolve(self, model: Model) -> Array:
        return jnp.ones(())


class Known(Given):
    """A given information: a matrix, a theta-shaped diagonal, or a function of theta for either.

    A matrix is in `ravel_pytree` order.
    """

    in_float64: bool = eqx.field(static=True)
    value: Held = reference()

    def __init__(self, value: Any):
        def leaf(x: Any) -> Any:
            require_unlabelled(x, _LABELLED)
            is_whole = isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.integer)
            if is_numbers(x) or (hasattr(x, "__array__") and not isinstance(x, Array)):
                x = np.asarray(x)
                return x if x.dtype.kind == "f" else x.astype(float)
            return x.astype(float) if is_whole else x

        if not callable(value):
            value = jax.tree.map(leaf, unwrap(value), is_leaf=is_numbers)
        self.value = pin_function(value, "value") if callable(value) else pin(value)
        self.in_float64 = getattr(value, "dtype", None) == np.float64

    def __repr__(self) -> str:
        return call("Known", value=self.value)

    @property
    def has_all_digits(self) -> bool:
        return self.in_float64

    def resolve(self, model: Model) -> Array:
        value, freedoms = self._as_given(model), model.freedoms
        if not any(
            x.simplex or x.symmetric or (value.ndim == 2 and not x.scored) for x in freedoms
        ):
            return value
        # The scores lie along the constraints of theta, so the information is taken there too.
        T = free_directions(tuple(x._replace(trained=x.scored) for x in freedoms), model.parameters)
        return T @ (T.T @ (value if value.ndim == 2 else jnp.diag(value)) @ T) @ T.T

    def _as_given(self, model: Model) -> Array:
        is_function = isinstance(self.value, Function)
        value = release(self.value.value if is_function else self.value)
        shapes = lambda tree: jax.tree.map(jnp.shape, eqx.filter(tree, eqx.is_inexact_array))
        # A diagonal that is shaped like a network can be called too.
        if is_function and shapes(value) != shapes(model.parameters):
            is_list = lambda x: isinstance(x, list) and not isinstance(model.parameters, list)
            found = apply(self.value, given=(release(model.theta),))
            value = jax.tree.map(lambda x: jnp.asarray(x, float), found, is_leaf=is_list)
        if shapes(value) == shapes(model.parameters):
            arrays = filter(eqx.is_inexact_array, jax.tree.leaves(value))
            return jnp.concatenate([leaf.ravel() for leaf in arrays])
        if shapes(value) not in ((model.size,), (model.size, model.size)):
            raise ValueError(
                f"Known needs a {model.size} x {model.size} matrix or a diagonal shaped like "
                f"theta, {shapes(model.parameters)}, but got {shapes(value)}."
            )
        return value
