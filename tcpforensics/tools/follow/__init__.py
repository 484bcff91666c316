"""Extracts one flow's payload."""
