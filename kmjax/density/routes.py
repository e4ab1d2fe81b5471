"""The choice of how a Fisher kernel is evaluated, made from the sizes alone."""

from kmjax.core.kernel import Kernel
from kmjax.density.conditional import Conditional
from kmjax.density.diagonal import diagonal
from kmjax.density.model import Model
from kmjax.density.sources import Identity, Known, Source
from kmjax.density.structured import Structured
from kmjax.density.whitened import TOO_LARGE, Options, whitened
from kmjax.density.woodbury import woodbury
from kmjax.numerics.devices import require_memory

_SMALL = 1024  # up to this many parameters, plain scores are quickest to compile and to run


def choose_route(model: Model, source: Source, options: Options) -> Kernel:
    """The prepared Fisher kernel."""
    if model.size <= _SMALL:
        return whitened(model, source, options)
    one_centre = options.normalized or not isinstance(source, Conditional)
    given = isinstance(source, Identity | Known)
    if not given and options.diagonal and options.normalized:
        return diagonal(model, source, options.damping)
    if not given and not options.diagonal and options.damping is not None and one_centre:
        measure = source.measure(model)
        if (length := measure.length) < model.size:
            what = "The Gram matrix of the information's points"
            require_memory((length, length), what, "Use fewer points. " + TOO_LARGE, copies=4)
            return woodbury(model, source, measure, options.damping, options.normalized)
    k = whitened(model, source, options)
    if k.factor.ndim == 2 or not one_centre:
        return k
    return Structured(model, k.factor, None if options.normalized else k.centre, k.source)
