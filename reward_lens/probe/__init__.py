"""Per-rollout scores from one hooked backward pass, and the directions of an update."""
