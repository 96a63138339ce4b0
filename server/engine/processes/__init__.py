"""The engine's process, its further ranks, and the front end's handle on them."""
