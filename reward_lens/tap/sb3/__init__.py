"""The adapter for Stable-Baselines3."""
