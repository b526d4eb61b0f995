"""Random calls, played against the real buffer and against the naive one. The soak plays them too."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("choosing", "comparing", "learner", "machine")), "tests.naive"
)
