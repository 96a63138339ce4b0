"""One thin module per protocol: its request bodies and its replies."""
