"""Statistics from kernels: diagnoses, standard errors and tests."""

from kmjax.stats.diagnosing import diagnose
from kmjax.stats.goodness_of_fit import ksd, stein_test
from kmjax.stats.independence import hsic, hsic_test
from kmjax.stats.inference import covariance, influence, standard_errors
from kmjax.stats.kernel_score import kernel_score_test
from kmjax.stats.score_testing import score_test
from kmjax.stats.stein import Stein
from kmjax.stats.tables import summary
from kmjax.stats.two_sample import mmd, mmd_test

__all__ = [
    "Stein",
    "covariance",
    "diagnose",
    "hsic",
    "hsic_test",
    "influence",
    "kernel_score_test",
    "ksd",
    "mmd",
    "mmd_test",
    "score_test",
    "standard_errors",
    "stein_test",
    "summary",
]
