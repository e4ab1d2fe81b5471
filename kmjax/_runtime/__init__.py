"""How work runs: compiled operations and their checks, precision, tiles and devices."""
