"""From a checkpoint to a running decoder. Imports nothing, so that `hub` can be used without torch."""
