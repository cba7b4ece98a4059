"""What a network solves."""
