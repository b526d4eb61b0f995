"""What Numba is taught, so that users' own `@njit` functions can call handles and `gae`.

Their compiled code names no kernel and holds no address, so it can be cached.
"""
