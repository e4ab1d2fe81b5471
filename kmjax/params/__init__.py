"""Hyperparameters: their marks, their domains, and how they print."""
