"""A view of one's own that draws nothing, so that its columns can be told in advance."""

from dataclasses import dataclass

import numpy as np

import jitreplay as jr


@dataclass(frozen=True)
class Echo(jr.CustomView):
    """It reads a later step, and the two before the drawn one where its episode has them."""

    reach: int
    reads: tuple[str, ...] | None = None

    def choose(self, drawn, rng):
        earlier = [np.where(drawn.before >= k, drawn.at(-np.minimum(drawn.before, k)), -1) for k in (1, 2)]
        return {"later": drawn.at(np.minimum(drawn.after, self.reach)), "earlier": np.stack(earlier, 1)}

    def compute(self, rows, chosen):
        later, earlier = chosen["later"], chosen["earlier"]
        columns = {"distance": later["ids"] - rows["ids"], "earlier_actions": earlier["action"]}
        columns |= {"cost": later["cost"], "doubled": rows["reward"] * 2}
        if "graph" in later:
            nodes = later["graph"]["nodes"].padded()
            columns["later_sum"] = nodes.sum(tuple(range(1, nodes.ndim)), np.float64)
        return columns

    def expected(self, row, episode, at):
        """The same for the naive buffer, from one row and the held steps of its episode."""
        later = episode[min(at + self.reach, len(episode) - 1)]
        earlier = [episode[at - k].values["action"] if at >= k else 0 for k in (1, 2)]
        columns = {"distance": np.int64(later.id - episode[at].id), "earlier_actions": np.int64(earlier)}
        columns |= {"cost": later.values["cost"], "doubled": row["reward"] + row["reward"]}
        if "graph" in (self.reads or later.values):
            columns["later_sum"] = later.values["graph"]["nodes"].value.sum(dtype=np.float64)
        return columns
