"""The cases of `newest`, `get` with fields or views, `moments`, an `assign` of one value and `resize`."""

from tests.soak.interrupted_calls import GOALS, SAMPLERS, WINDOWS, Buffer, on_buffer, with_batches


class ResizedBuffer(Buffer):
    """Its folder must open with the capacity that it has."""

    def observe(self):
        self.options["capacity"] = self.it.capacity
        return super().observe()


def resizing(storage, **options):
    options |= {"storage": storage, "sampler": SAMPLERS["Prioritized"], "views": WINDOWS}
    return on_buffer(f"resize on {storage}", lambda s: s.it.resize(16), ResizedBuffer, **options)


CASES = [
    on_buffer("newest and moments", lambda s: (s.it.newest(2, 0), s.it.moments("reward"))),
    on_buffer("get of some fields", lambda s: s.it.get(s.ids[:3], "reward")),
    on_buffer("get with views", lambda s: s.it.get(s.ids[:3], views=True), views=GOALS),
    on_buffer("assign of one value", lambda s: s.it.assign(s.ids, reward=0.5)),
    resizing("heap", prepare=with_batches),
    resizing("shared"),
    resizing("mapped"),
]
