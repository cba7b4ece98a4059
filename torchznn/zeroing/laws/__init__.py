"""What a network imposes on its error: gains, activations and noise."""
