"""The wire protocols, and the service that they share."""
