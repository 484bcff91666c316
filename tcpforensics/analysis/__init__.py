"""Turns tracked state into causes and estimates."""
