"""Utilities that know nothing of TCP."""
