"""Comparing networks: models by noises by starts, with a paper's table and figure."""
