"""What has been written, and how to read it: the rings, their rows and frames, and the plan of a batch."""
