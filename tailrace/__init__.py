"""An inference server for decoder-only language models."""
