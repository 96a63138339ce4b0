"""From a checkpoint to a running model. Imports nothing, so that `hub` can be used without torch."""
