"""Drafts, which make a step yield several tokens and never change a reply."""
