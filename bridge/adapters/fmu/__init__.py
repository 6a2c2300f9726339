"""The adapter for co-simulation FMUs of FMI 2 and 3, which it runs through FMPy. Start at `client.py`."""
