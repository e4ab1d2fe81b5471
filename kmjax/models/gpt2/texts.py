"""Texts as points: pairs `(prefixes, labels)`, with a label to predict from each prefix."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from kmjax.data.batches import Padded
from kmjax.models.gpt2.network import Config


class Prefixes(NamedTuple):
    """What the network reads of a text.

    Attributes:
        tokens: the start token, then all but the last token of the text, then the padding.
        prompt_length: how many of the text's tokens are given, and so are neither scored nor drawn.
    """

    tokens: Padded
    prompt_length: Any


# One text, or a batch with a row for each. The mask of the labels says which of them are scored.
Texts = tuple[Prefixes, Padded]


def _listed(items: Iterable[Any], name: str) -> list[Any]:
    if isinstance(items, str):
        raise TypeError(f"{name} must be a list, got one string. Pass [{items!r:.40}].")
    return list(items)


def _checked_tokens(config: Config, sequence: Any, what: str) -> np.ndarray:
    tokens = np.asarray(sequence)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"{what} must be a list of integer tokens, got {sequence!r:.60}. For strings, use "
            "tokenizer.encode."
        )
    if (is_unknown := (tokens < 0) | (tokens >= config.vocabulary)).any():
        raise ValueError(
            f"{what} holds the token {tokens[is_unknown][0]}, but the model has the tokens 0 to "
            f"{config.vocabulary - 1}. Use the model's own tokenizer, and leave out any padding."
        )
    return tokens.astype(np.int32)


def pad_tokens(
    config: Config, sequences: Iterable[Any], prompts: Iterable[Any] | None, length: int | None
) -> Texts:
    """Lists of tokens as one batch of texts, each after its prompt."""
    sequences = _listed(sequences, "sequences")
    prompts = [[]] * len(sequences) if prompts is None else _listed(prompts, "prompts")
    if not sequences:
        raise ValueError("There are no texts. Pass a list of at least one.")
    if len(prompts) != len(sequences):
        raise ValueError(
            f"There are {len(prompts)} prompts for {len(sequences)} texts. Give one for each, "
            "which may be empty."
        )
    if length is not None and length > config.context:
        raise ValueError(f"length={length} is more than the model's context of {config.context}.")
    most = config.context if length is None else length
    rows = []
    for i, (prompt, sequence) in enumerate(zip(prompts, sequences, strict=True)):
        given = _checked_tokens(config, prompt, f"Prompt {i}")
        scored = _checked_tokens(config, sequence, f"Text {i}")
        if not len(scored):
            raise ValueError(f"Text {i} is empty, so it has nothing to score. Leave it out.")
        rows.append(np.concatenate([given, scored]))
        if len(rows[i]) > most:
            limit = f"the model's context of {most}" if length is None else f"length={length}"
            raise ValueError(
                f"Text {i} has {len(rows[i])} tokens, counting any prompt, which is more than "
                f"{limit}. Shorten it, or split it into several texts."
            )
    lengths = np.array([len(row) for row in rows])
    prompt_lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    positions = np.arange(lengths.max() if length is None else length)
    is_real = positions < lengths[:, None]
    labels = np.zeros(is_real.shape, np.int32)
    labels[is_real] = np.concatenate(rows)
    read = np.where(is_real, np.insert(labels[:, :-1], 0, config.start_token, axis=1), 0)
    is_scored = is_real & (positions >= prompt_lengths[:, None])
    return Prefixes(Padded(read, is_real), prompt_lengths), Padded(labels, is_scored)


class Tokenizer:
    """Turns strings into the points of a model, and back. `load` makes one."""

    def __init__(self, backend: Any, config: Config):
        self._backend, self._config = backend, config

    def tokenize(self, text: str) -> list[int]:
        """The tokens of one string, of any length."""
        if not isinstance(text, str):
            raise TypeError(
                f"A text must be a string, got {text!r:.60}. For tokens, use model.pad."
            )
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode(
        self,
        texts: Iterable[str],
        *,
        prompts: Iterable[str] | None = None,
        length: int | None = None,
    ) -> Texts:
        """Strings as a batch of points.

        Args:
            texts: the strings to score.
            prompts: for each text, a string that comes before it and is not scored. The two are
                tokenized apart, so put a space between them at the start of the text.
            length: the number of tokens to pad to, by default that of the longest. Batches of one
                shape share their compiled code.
        """
        sequences = [self.tokenize(text) for text in _listed(texts, "texts")]
        given = None if prompts is None else map(self.tokenize, _listed(prompts, "prompts"))
        return pad_tokens(self._config, sequences, given, length)

    def decode(self, texts: Texts) -> list[str]:
        """The string of each text's scored tokens, which leaves out its prompt."""
        labels, is_scored = jax.tree.map(np.atleast_2d, texts[1])
        return [
            self._backend.decode(row[mask].tolist(), skip_special_tokens=False)
            for row, mask in zip(labels, is_scored, strict=True)
        ]
