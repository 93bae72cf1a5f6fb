"""`profile`: sums a run's time, and writes it as a page or a trace."""
