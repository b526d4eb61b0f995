"""The kernels behind the handles that users' own compiled loops call."""
