"""The scores of a batch, kept whole or as factors."""
