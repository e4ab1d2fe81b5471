"""Learning hyperparameters, regression and tests."""

__all__: list[str] = []
