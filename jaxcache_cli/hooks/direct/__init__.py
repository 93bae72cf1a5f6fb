"""Direct mode: a call whose fingerprint is known goes from its arguments to its entry. See docs/direct.md."""
