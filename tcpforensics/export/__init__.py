"""Typed tables and documents: JSON, CSV and DataFrames."""

SCHEMA_VERSION = 1  # of every JSON document; not incremented for added fields
