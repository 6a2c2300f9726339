"""Launching and terminating simulator processes on POSIX and Windows."""
