"""Runs jobs on the engine, for the HTTP routes, the commands and the Python API alike."""
