"""A language model's rollouts, and the warnings about them while it trains."""
