"""What every run needs: its settings, its folder, its Trainer and its processes."""
