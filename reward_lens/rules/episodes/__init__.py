"""Play actors and policies in an environment, and keep what they did."""
