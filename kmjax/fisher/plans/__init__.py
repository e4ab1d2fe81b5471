"""The plans of a Fisher kernel whose information has been worked out."""

from kmjax._runtime.precision import Wide, in_working_precision
from kmjax.fisher.metrics.diagonal import Diagonal
from kmjax.fisher.metrics.iterative import Iterated
from kmjax.fisher.metrics.kronecker import Kronecker
from kmjax.fisher.metrics.woodbury import Woodbury
from kmjax.fisher.plans.iterated import IteratedPlan
from kmjax.fisher.plans.leafwise import Leafwise
from kmjax.fisher.plans.whitened import Whitened
from kmjax.fisher.plans.woodbury import WoodburyPlan
from kmjax.fisher.routes import Problem
from kmjax.fisher.scores.scorer import Scorer
from kmjax.fisher.summing import Information
from kmjax.plans.base import Plan


def fisher_plan(problem: Wide[Problem], information: Wide[Information]) -> Plan:
    """Plain scores in float64, unless the model is large and the metric can use their factors."""
    uses_factors = isinstance(information.value.metric, Diagonal | Kronecker | Woodbury | Iterated)
    if not (problem.value.is_large and uses_factors):
        return Whitened(problem, information)
    bulk, (metric, centre, _) = in_working_precision((problem.value, information.value))
    if isinstance(metric, Woodbury):
        return WoodburyPlan(bulk, metric.scorer(bulk.model), metric)
    if isinstance(metric, Iterated):
        return IteratedPlan(bulk, metric.scorer(bulk.model), metric)
    assert isinstance(metric, Diagonal | Kronecker)
    blocks = metric.by_leaf(bulk.model) if isinstance(metric, Diagonal) else metric.blocks
    return Leafwise(bulk, Scorer(bulk.model, blocks, centre))
