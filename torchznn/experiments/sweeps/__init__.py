"""Many runs at once, and their summary."""
