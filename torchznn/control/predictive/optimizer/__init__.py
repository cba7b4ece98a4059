"""Finding the plan of least cost over one horizon."""
