"""Checkpoint formats other than plain floats. Each converts to the one packed weight."""
