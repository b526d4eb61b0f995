"""Look for faults in a buffer's steps, and into its checkpoints."""
