"""What the other processes of `on_ray.py` run. As a program, it unpickles a writer and adds until it is killed."""

import itertools
import pickle
import sys
import time
from pathlib import Path


def count(writer, values):
    for x in values:
        writer.add(x=x, terminated=False, truncated=False)


if __name__ == "__main__":
    writer = pickle.loads(Path(sys.argv[1]).read_bytes())
    for x in itertools.count():
        count(writer, [x])
        time.sleep(0.01)
