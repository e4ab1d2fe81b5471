"""GPT-2 in plain JAX, as a log-density of texts.

`load` needs the extra `gpt2`. The rest needs nothing more than kmjax does.
"""

from kmjax.models.gpt2.loading import load
from kmjax.models.gpt2.model import Model, initialize
from kmjax.models.gpt2.network import Config
from kmjax.models.gpt2.texts import Tokenizer

__all__ = ["Config", "Model", "Tokenizer", "initialize", "load"]
