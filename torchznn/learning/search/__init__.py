"""The choice of a model by its free run on held-out rows."""
