"""Loads TOML rules and evaluates them on metrics."""
