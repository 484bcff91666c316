"""Decodes bytes into segments: file formats, compression, link layers and protocol headers."""
