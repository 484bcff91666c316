"""Per-packet work that needs no connection state: clock correction, deduplication and batching."""
