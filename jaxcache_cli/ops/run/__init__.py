"""`run`: starts a program under the hooks, and judges what it reports."""
