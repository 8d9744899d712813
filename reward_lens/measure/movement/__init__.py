"""Effect: how far behaviour moved."""
