"""The prompt cache on disk: its keys, its files, and the threads that move pages."""
