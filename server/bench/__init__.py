"""Load generation and its figures, for any server."""
