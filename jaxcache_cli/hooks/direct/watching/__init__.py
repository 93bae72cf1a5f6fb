"""Finds out what a trace reads, and whether it does anything but read."""
