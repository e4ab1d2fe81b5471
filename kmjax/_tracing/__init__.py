"""A user's function: its trace, its key, its replay in wider types, and its labels."""
