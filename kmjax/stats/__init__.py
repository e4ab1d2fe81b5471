"""Statistics from kernels: diagnoses and tests."""

from kmjax.stats.diagnosing import diagnose
from kmjax.stats.inference import influence, standard_errors
from kmjax.stats.score_testing import score_test

__all__ = ["diagnose", "influence", "score_test", "standard_errors"]
