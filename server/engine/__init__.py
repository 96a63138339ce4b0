"""Runs the scheduler's steps on a model. Importing the package imports no torch."""
