"""Replays one direction in the sender's order, and reconstructs its state."""
