"""What should happen next: the pure core, and the projector and simulator that drive it."""
