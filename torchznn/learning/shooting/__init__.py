"""Training by multiple shooting, for models whose states are not measured."""
