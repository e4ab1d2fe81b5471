"""The choice of how a Fisher kernel is evaluated."""

from kmjax.core.kernel import Kernel
from kmjax.density.model import Model
from kmjax.density.sources import Source
from kmjax.density.whitened import Options, whitened


def choose_route(model: Model, source: Source, options: Options) -> Kernel:
    """The prepared Fisher kernel."""
    return whitened(model, source, options)
