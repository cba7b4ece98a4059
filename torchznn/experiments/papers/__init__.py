"""The source papers' examples."""
