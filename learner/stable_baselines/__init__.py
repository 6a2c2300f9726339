"""Training with Stable-Baselines3. Every module here imports it and PyTorch, so `methods.sb3` imports them lazily."""
