"""What a Stable-Baselines3 model holds, and how it acts."""
