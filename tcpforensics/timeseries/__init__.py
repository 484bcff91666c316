"""Per-packet NumPy columns of one flow."""
