"""What all routes share: connections, keys, bodies, delivery and logs."""
