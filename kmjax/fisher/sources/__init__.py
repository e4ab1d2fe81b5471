"""Where the information comes from: weighted points, or a given value."""
