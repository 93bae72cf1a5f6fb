"""What the commands do. Everything here returns data and never prints."""
