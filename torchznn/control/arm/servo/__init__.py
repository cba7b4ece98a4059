"""From the error at the end of an arm to its joint velocities."""
