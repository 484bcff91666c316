"""Copies a capture with comments for Wireshark."""
