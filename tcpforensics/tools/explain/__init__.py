"""Explains one loss episode or one frame."""
