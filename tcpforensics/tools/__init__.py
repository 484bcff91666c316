"""Per-frame analysis commands that complement Wireshark."""
