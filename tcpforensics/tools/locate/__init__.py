"""Locates loss and delay by comparing two captures of the same traffic."""
