"""Networks as recurrences on a grid of samples."""
