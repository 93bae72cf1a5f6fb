"""What we keep for this user, outside any cache."""
