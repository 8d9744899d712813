"""Simulated GRPO runs, hacked and honest, on which discovery is scored."""
