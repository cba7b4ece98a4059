"""Running a discrete Hopfield network."""
