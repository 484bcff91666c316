"""Simulated transfers by the TCP stacks of ns-3 and lwIP, with ground truth from the sender's own state."""
