"""What Numba is taught, so that users' own `@njit` functions can call handles and `gae`.

Their compiled code names no kernel and holds no address, so it can be cached. This folder and `kernels/compiled/` are
imported only for such functions. A call on a buffer goes this way:

1. As the user's function compiles, `buffer.py` checks names, ranks and dtypes, and `handles.py` emits code that
   describes the arguments on the stack.
2. `enter`, in `kernels/compiled/entry.py`, takes the GIL, runs signal handlers, and takes the lock of the method's
   route, which is the one that Python's call takes.
3. The route, in `kernels/compiled/buffer.py`, checks shapes and values, and runs the tasks of an add or a sample. It
   copies a sample from its own block into the user's arrays.
4. If it declines, `buffer/compiled.py` makes the buffer's own call, which words any refusal, and sets the route for
   next time. The reader drops the routes with its shortcuts, and at `close`.

A check that a shortcut gains belongs in the route too. A tree goes the same way, through each folder's `tree.py` and
`samplers/compiled.py`.
"""
