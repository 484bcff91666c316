"""Text and HTML reports for people."""
