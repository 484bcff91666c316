"""One direction's limiting factor and path estimates."""
