"""Everything between a request and the model."""
