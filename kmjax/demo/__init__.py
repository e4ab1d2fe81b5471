"""Speaker identification with a Fisher kernel. Run `python -m kmjax.demo`."""

from importlib import resources
from typing import Literal

import numpy as np


def load_vowels(split: Literal["train", "test"]) -> tuple[list[np.ndarray], np.ndarray]:
    """The Japanese Vowels utterances, each of shape (frames, 12), and their speakers, 0 to 8.

    The data are by Kudo, Toyama and Shimbo: see japanese_vowels.md beside this file.
    """
    with resources.files(__name__).joinpath("japanese_vowels.npz").open("rb") as file:
        data = np.load(file)
        ends = np.cumsum(data[f"{split}_lengths"])
        return np.split(data[f"{split}_frames"], ends[:-1]), data[f"{split}_speakers"] - 1
