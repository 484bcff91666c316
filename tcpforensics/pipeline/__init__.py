"""Runs sources through the analysis. Owns every process that reads a capture."""
