"""Joins the modules marked `# cython:` into extensions and derives their C declarations. See docs/architecture.md."""
