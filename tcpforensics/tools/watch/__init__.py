"""Shows and saves what `watch` finds."""
