"""Capture-wide results, built from summaries that can be merged."""
