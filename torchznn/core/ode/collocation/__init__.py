"""Solving a whole run at once: the state is a polynomial on each panel of a mesh, and time is a batch dimension."""
