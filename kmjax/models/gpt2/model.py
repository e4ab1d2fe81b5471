"""A GPT-2 with its weights: the log-density of a text, and the draws for its information."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from kmjax._runtime.transforms import nan_unless, usual_promotion
from kmjax.data.batches import Padded
from kmjax.models.clustering import generator
from kmjax.models.gpt2.network import Cache, Config, Weights, empty_cache, forward, shapes
from kmjax.models.gpt2.texts import Prefixes, Texts, pad_tokens
from kmjax.params.domains import unwrap

# The standard deviation of a new matrix, which is the `initializer_range` of GPT-2.
_INITIAL_SCALE = 0.02


class Model(eqx.Module):
    """A GPT-2 with its weights. `load` and `initialize` make one.

    theta is a dict of any of the weights, and the model supplies the others. The model is a pytree,
    so a kernel passes those to its compiled code as arguments.

    Attributes:
        config: the sizes.
        weights: all of the weights, by name.
    """

    config: Config = eqx.field(static=True)
    weights: Weights

    def select(self, *patterns: str) -> Weights:
        """The theta of the weights whose names match a pattern, such as `"*.mlp.*.weight"`."""
        if not patterns:
            raise TypeError('select needs a pattern, such as "*.mlp.*.weight", or "*" for all.')
        theta: Weights = {}
        for pattern in patterns:
            if not (names := fnmatch.filter(self.weights, pattern)):
                raise ValueError(
                    f"No weight matches {pattern!r}. The names are the keys of model.weights, "
                    "such as 'h.0.mlp.c_fc.weight', and * stands for any characters."
                )
            theta |= {name: self.weights[name] for name in names}
        return theta

    def pad(
        self,
        sequences: Iterable[Any],
        *,
        prompts: Iterable[Any] | None = None,
        length: int | None = None,
    ) -> Texts:
        """`Tokenizer.encode` for texts and prompts that are lists of tokens already."""
        return pad_tokens(self.config, sequences, prompts, length)

    @usual_promotion()
    def log_density(self, theta: Weights, text: Texts) -> Array:
        """The log-probability of one text, given its prompt and its length.

        It is the sum over the scored tokens, in float32 at least. A token out of range gives NaN.
        """
        if not (isinstance(text, tuple) and len(text) == 2 and isinstance(text[1], Padded)):
            raise TypeError(
                "A text is one point of tokenizer.encode(strings) or of model.pad(tokens), got "
                f"{type(text).__name__}."
            )
        prefixes, (labels, is_scored) = text
        logits = self.logits(theta, prefixes)
        labels = jnp.where(is_scored, labels, 0)
        chosen = jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
        log_probs = jnp.where(is_scored, chosen - jax.nn.logsumexp(logits, axis=1), 0)
        tokens = jnp.concatenate([labels, _without_padding(prefixes)])
        is_known = (tokens >= 0) & (tokens < self.config.vocabulary)
        return log_probs.sum() * nan_unless(is_known.all())

    @usual_promotion()
    def logits(self, theta: Weights, prefixes: Prefixes) -> Array:
        """The logits for each label of one text, of shape (length, vocabulary)."""
        tokens = _without_padding(prefixes)
        if tokens.ndim != 1 or len(tokens) > self.config.context:
            raise ValueError(
                f"The model takes one text of up to {self.config.context} tokens, got shape "
                f"{tokens.shape}. For a batch, use jax.vmap."
            )
        return forward(self.config, self._with(theta), tokens, jnp.arange(len(tokens)))[0]

    @usual_promotion()
    def draw_labels(self, key: Array, theta: Weights, prefixes: Prefixes) -> Padded:
        """A label from the model for each real prefix of one text, in one pass.

        This is the sampler in `km.Conditional(prefixes, km.Sampled(model.draw_labels, key, 1))`.
        """
        labels = jax.random.categorical(key, self.logits(theta, prefixes))
        return Padded(labels.astype(jnp.int32), _is_scored(prefixes))

    def sampler(self, texts: Texts) -> Callable[[Array, Weights], Texts]:
        """The `sampler(key, theta)` for `km.Sampled`, which writes texts token by token.

        Each draw takes its length and its prompt from one of the batch `texts`, picked at random.
        """
        prefixes = texts[0] if isinstance(texts, tuple) else None
        if not isinstance(prefixes, Prefixes) or np.ndim(prefixes.prompt_length) != 1:
            raise TypeError("sampler takes a batch from tokenizer.encode or from model.pad.")
        return functools.partial(_draw_text, self, prefixes)

    def _with(self, theta: Weights) -> Weights:
        """All of the weights, with those of theta in place of the model's."""
        theta = unwrap(theta)
        if not isinstance(theta, Mapping):
            raise TypeError(
                f"theta must be a dict, as model.select gives, got {type(theta).__name__}."
            )
        for name, value in theta.items():
            if name not in self.weights:
                raise ValueError(f"The model has no weight {name!r}. Use model.select for theta.")
            if jnp.shape(value) != (shape := self.weights[name].shape):
                raise ValueError(f"{name!r} must have shape {shape}, got {jnp.shape(value)}.")
        return {name: jnp.asarray(value) for name, value in {**self.weights, **theta}.items()}


def _without_padding(prefixes: Prefixes) -> Array:
    """The tokens, with 0 for the padding, whatever it holds."""
    if not isinstance(prefixes, Prefixes):
        raise TypeError(
            "Expected the first part of a text from tokenizer.encode or from model.pad, got "
            f"{type(prefixes).__name__}."
        )
    return jnp.where(prefixes.tokens.mask, prefixes.tokens.values, 0)


def _is_scored(prefixes: Prefixes) -> Array:
    is_real = prefixes.tokens.mask
    return is_real & (jnp.arange(len(is_real)) >= prefixes.prompt_length)


@usual_promotion()
def _draw_text(model: Model, batch: Prefixes, key: Array, theta: Weights) -> Texts:
    """One draw by ancestral sampling. With the cache, each step works on one position."""
    config, weights = model.config, model._with(theta)
    count, length = batch.tokens.mask.shape
    keys = jax.random.split(key, length + 1)
    row = jax.random.randint(keys[0], (), 0, count)
    like = jax.tree.map(lambda x: jnp.asarray(x)[row], batch)
    given, is_scored = _without_padding(like), _is_scored(like)

    def step(state: tuple[Array, Cache], position: Array) -> tuple[Any, Any]:
        token, cache = state
        logits, cache = forward(config, weights, token[None], position[None], cache)
        drawn = jax.random.categorical(keys[position + 1], logits[0]).astype(token.dtype)
        label = jnp.where(is_scored[position], drawn, jnp.roll(given, -1)[position])
        return (label, cache), (token, label)

    start = given[0], empty_cache(config, weights, length)
    _, (tokens, labels) = jax.lax.scan(step, start, jnp.arange(length))
    return like._replace(tokens=Padded(tokens, like.tokens.mask)), Padded(labels, is_scored)


def initialize(key: Array, config: Config, dtype: DTypeLike = jnp.float32) -> Model:
    """An untrained model: small random matrices, scales of 1 and biases of 0."""
    rng = generator(key)

    def new(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 2:
            return _INITIAL_SCALE * rng.standard_normal(shape, np.float32)
        return np.zeros(shape) if name.endswith(".bias") else np.ones(shape)

    weights = {name: as_weight(new(name, shape), dtype) for name, shape in shapes(config).items()}
    return Model(config, weights)


def as_weight(array: np.ndarray, dtype: DTypeLike) -> Array:
    """`array` on the device, converted on the host so that nothing is compiled."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type such as jnp.bfloat16, got {jnp.dtype(dtype)}.")
    return jax.device_put(array.astype(jnp.dtype(dtype), copy=False))
