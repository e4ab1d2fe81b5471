"""Statistics from kernels: diagnoses and tests."""

from kmjax.stats.diagnosing import diagnose
from kmjax.stats.score_testing import score_test

__all__ = ["diagnose", "score_test"]
