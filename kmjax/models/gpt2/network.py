"""The forward pass of GPT-2, on one sequence of tokens.

The weights are a flat dict under the names of the published checkpoints, such as
`"h.0.mlp.c_fc.weight"`. Each matrix is a leaf of its own and is applied as `x @ w`. The embedding
`"wte.weight"` is the output layer too.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.limits import positive_integer

Weights = dict[str, Array]
# For each layer, the keys and the values at all positions, each (positions, heads, head width).
Cache = list[tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a GPT-2.

    Attributes:
        vocabulary: the number of different tokens.
        context: the most tokens in a text.
        width: the length of the vector at each position.
        layers: the number of blocks.
        heads: the number of attention heads, which divides `width`.
        mlp_width: the width inside each MLP, or None for four times `width`.
        start_token: the token that stands before every text, from which the first is predicted.
        epsilon: what layer normalisation adds to a variance.
    """

    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    mlp_width: int | None = None
    start_token: int = 0
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        for name in "vocabulary", "context", "width", "layers", "heads":
            positive_integer(getattr(self, name), name)
        if self.width % self.heads:
            raise ValueError(f"heads must divide width={self.width}, got {self.heads}.")
        if not 0 <= self.start_token < self.vocabulary:
            raise ValueError(
                f"start_token must lie in 0 to {self.vocabulary - 1}, got {self.start_token}."
            )


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The name and the shape of every weight."""
    width, inner = config.width, config.mlp_width or 4 * config.width
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    parts = {f"h.{i}.{name}": shape for i in range(config.layers) for name, shape in block.items()}
    parts["ln_f"] = (width,)
    return {
        "wte.weight": (config.vocabulary, width),
        "wpe.weight": (config.context, width),
        **{f"{name}.weight": shape for name, shape in parts.items()},
        **{f"{name}.bias": shape[-1:] for name, shape in parts.items()},
    }


def _activation_type(weights: Weights) -> jnp.dtype:
    return jnp.result_type(*weights.values())


def _sum_type(x: Array) -> jnp.dtype:
    """The type for sums over `x`, in which 16-bit floats would lose too many digits."""
    return jnp.promote_types(x.dtype, jnp.float32)


def _normalize(config: Config, weights: Weights, name: str, x: Array) -> Array:
    wide = x.astype(_sum_type(x))
    centred = wide - wide.mean(axis=-1, keepdims=True)
    variance = jnp.square(centred).mean(axis=-1, keepdims=True)
    standard = (centred * jax.lax.rsqrt(variance + config.epsilon)).astype(x.dtype)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _attend(queries: Array, keys: Array, values: Array, positions: Array) -> Array:
    """Each query's mean of the values up to its own position, with the heads side by side."""
    products = jnp.einsum("thd,shd->hts", queries, keys, preferred_element_type=_sum_type(keys))
    is_seen = jnp.arange(len(keys)) <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(is_seen, products / math.sqrt(keys.shape[-1]), -jnp.inf))
    return jnp.einsum("hts,shd->thd", shares.astype(values.dtype), values).reshape(len(queries), -1)


def empty_cache(config: Config, weights: Weights, length: int) -> Cache:
    """A cache with room for `length` positions."""
    shape = length, config.heads, config.width // config.heads
    zeros = jnp.zeros(shape, _activation_type(weights))
    return [(zeros, zeros)] * config.layers


def forward(
    config: Config,
    weights: Weights,
    tokens: Array,
    positions: Array,
    cache: Cache | None = None,
) -> tuple[Array, Cache]:
    """The logits of the token that follows each of `tokens`, and the cache that includes them.

    Padding comes last, where no real token attends to it. Without a cache, `positions` must count
    from 0. The logits are in float32 at least.
    """

    def linear(name: str, x: Array) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    normalize = functools.partial(_normalize, config, weights)
    embedding = weights["wte.weight"]
    x = embedding[tokens].astype(_activation_type(weights)) + weights["wpe.weight"][positions]
    updated = []
    for i in range(config.layers):
        joined = linear(f"h.{i}.attn.c_attn", normalize(f"h.{i}.ln_1", x))
        queries, keys, values = jnp.split(joined.reshape(len(x), 3 * config.heads, -1), 3, axis=1)
        if cache is not None:
            keys = cache[i][0].at[positions].set(keys)
            values = cache[i][1].at[positions].set(values)
        updated.append((keys, values))
        x += linear(f"h.{i}.attn.c_proj", _attend(queries, keys, values, positions))
        inner = linear(f"h.{i}.mlp.c_fc", normalize(f"h.{i}.ln_2", x))
        x += linear(f"h.{i}.mlp.c_proj", jax.nn.gelu(inner, approximate=True))
    x = normalize("ln_f", x)
    # GPT-2's logits lie near -100, where neighbouring bfloat16 numbers are 0.5 apart.
    return jnp.einsum("td,vd->tv", x, embedding, preferred_element_type=_sum_type(x)), updated
