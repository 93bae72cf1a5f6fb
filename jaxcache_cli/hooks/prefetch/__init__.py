"""Loading ahead: loads what a program asked for last time, on another thread, while it traces."""
