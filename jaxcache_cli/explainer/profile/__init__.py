"""Where a run's time went, and what would save some. `findings` holds values, and `wording` alone has words."""
