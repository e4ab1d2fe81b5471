"""The forms in which an information is summed, kept and inverted."""
