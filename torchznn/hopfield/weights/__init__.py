"""What is known of weights and thresholds that change with time."""
