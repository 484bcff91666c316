"""The waits and failures of one connection, as evidence for causes."""
