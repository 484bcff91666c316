"""Compares captures side by side."""
