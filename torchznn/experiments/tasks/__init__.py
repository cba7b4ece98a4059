"""What the commands do with a user's own problem or data."""
