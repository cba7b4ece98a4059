"""What every family shares: errors, signals, integration, results and files."""
