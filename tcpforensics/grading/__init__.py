"""Grades lab captures against a rubric."""
