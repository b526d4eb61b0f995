"""How a Python function becomes a kernel, and what it can take. This is where private parts of Numba are used."""
