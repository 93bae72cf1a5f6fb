"""The full-screen browser. Only `browse` imports it, and with it Textual."""
