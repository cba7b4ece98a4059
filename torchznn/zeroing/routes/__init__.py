"""The ways from a network's start to its trajectory."""
