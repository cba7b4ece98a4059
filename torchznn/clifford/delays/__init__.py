"""Simulating a network with delays."""
