"""`inspect` and `extract`: what one entry, Exported or pickle holds."""
