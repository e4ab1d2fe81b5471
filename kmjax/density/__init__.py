"""A model and its supports: a log-density at one theta, and the sets that hold its mass."""
