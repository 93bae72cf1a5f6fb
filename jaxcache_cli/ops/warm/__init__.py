"""`warm`: compiles ahead of time, in workers."""
