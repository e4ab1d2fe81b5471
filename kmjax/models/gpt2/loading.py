"""Reading a GPT-2 checkpoint, from a folder or from the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from kmjax.extras import needs
from kmjax.models.gpt2.model import Model, as_weight
from kmjax.models.gpt2.network import Config, Weights, shapes
from kmjax.models.gpt2.texts import Tokenizer

_FILES = "config.json", "tokenizer.json", "model.safetensors"
# The settings that change the forward pass, each with the values that this one computes. The first
# value is the default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}
# Transformers also reads four settings under these names, which take precedence.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# Older checkpoints store the causal mask under these names. They are no weights.
_MASKS = ".attn.bias", ".attn.masked_bias"


def load(
    source: str | os.PathLike[str], *, dtype: DTypeLike | None = None, revision: str | None = None
) -> tuple[Model, Tokenizer]:
    """A pretrained model and its tokenizer.

    Args:
        source: a folder with `config.json`, `tokenizer.json` and `model.safetensors`, or else a
            name on the Hugging Face Hub, such as `"distilbert/distilgpt2"`.
        dtype: the type of the weights, by default that in which they are stored.
        revision: for a name, the branch, tag or commit to download.
    """
    config = _read_config(_find(source, "config.json", revision))
    tokenizer = _read_tokenizer(_find(source, "tokenizer.json", revision), config)
    weights = _read_weights(_find(source, "model.safetensors", revision), config, dtype)
    return Model(config, weights), tokenizer


def _find(source: str | os.PathLike[str], name: str, revision: str | None) -> Path:
    """The path of one file of a checkpoint, downloaded if need be."""
    folder = Path(source).expanduser()
    is_name = isinstance(source, str) and not (folder.is_absolute() or source.startswith("."))
    if is_name and not folder.is_dir():
        with needs("gpt2"):
            from huggingface_hub import hf_hub_download
        return Path(hf_hub_download(str(source), name, revision=revision))
    if not (folder / name).is_file():
        raise FileNotFoundError(
            f"There is no {folder / name}. A model's folder holds {', '.join(_FILES)}."
        )
    return folder / name


def _read_config(path: Path) -> Config:
    settings = json.loads(path.read_text("utf-8"))
    settings |= {name: settings[alias] for alias, name in _ALIASES.items() if alias in settings}
    for name, supported in _SUPPORTED.items():
        if settings.get(name, supported[0]) not in supported:
            raise ValueError(
                f"The checkpoint has {name}={settings[name]!r}, but kmjax's GPT-2 needs "
                f"{supported[0]!r}. For another network, write its log-density for km.Fisher."
            )
    # A checkpoint may leave out the settings that equal those of the smallest GPT-2.
    return Config(
        vocabulary=settings.get("vocab_size", 50257),
        context=settings.get("n_positions", 1024),
        width=settings.get("n_embd", 768),
        layers=settings.get("n_layer", 12),
        heads=settings.get("n_head", 12),
        mlp_width=settings.get("n_inner"),
        start_token=_start_token(settings),
        epsilon=settings.get("layer_norm_epsilon", 1e-5),
    )


def _start_token(settings: dict[str, Any]) -> int:
    """The token that begins a text, or else the one that ends the text before it."""
    for name in "bos_token_id", "eos_token_id":
        if isinstance(token := settings.get(name, 50256), int):
            return token
    raise ValueError(
        "The checkpoint names no token to start a text. Set bos_token_id in its config."
    )


def _read_tokenizer(path: Path, config: Config) -> Tokenizer:
    with needs("gpt2"):
        import tokenizers
    # A stored tokenizer may be set to cut or to pad texts, which it would do in silence.
    settings = json.loads(path.read_text("utf-8")) | {"truncation": None, "padding": None}
    backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
    # From version 1 of tokenizers, only a compiled tokenizer can encode.
    return Tokenizer(backend.compile() if hasattr(backend, "compile") else backend, config)


def _read_weights(path: Path, config: Config, dtype: DTypeLike | None) -> Weights:
    with needs("gpt2"):
        from safetensors import safe_open
    weights = {}
    with safe_open(str(path), framework="np") as file:
        stored = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118
        for name, shape in shapes(config).items():
            array = file.get_tensor(stored[name]) if name in stored else None
            if array is None or array.shape != shape:
                found = "lacks it" if array is None else f"has shape {array.shape}"
                raise ValueError(
                    f"config.json calls for {name!r} of shape {shape}, but {path.name} {found}. "
                    "Take both files from one checkpoint."
                )
            weights[name] = as_weight(array, array.dtype if dtype is None else dtype)
        if (head := stored.pop("lm_head.weight", None)) and not np.array_equal(
            file.get_tensor(head), file.get_tensor(stored["wte.weight"])
        ):
            raise ValueError(
                "The checkpoint's lm_head.weight differs from its wte.weight, but kmjax's GPT-2 "
                "uses one matrix for both. For another network, write its log-density for "
                "km.Fisher."
            )
    if surplus := [name for name in stored if name not in weights and not name.endswith(_MASKS)]:
        raise ValueError(
            f"{path.name} holds {surplus[0]!r}, which the GPT-2 of config.json does not use. Take "
            "both files from one checkpoint of a language model."
        )
    return weights
