"""Compares event labels with Wireshark's `tcp.analysis` flags."""
