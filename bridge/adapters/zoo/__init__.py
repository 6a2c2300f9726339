"""The adapter for PettingZoo and Gymnasium environments. Start at `client.py`."""
