"""The `jitreplay` command, which looks at checkpoints."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitreplay import checkpoint
from jitreplay.buffer.cards import describe_gates
from jitreplay.checkpoint.folders import Folder
from jitreplay.kernels.ring import count_held
from jitreplay.storage.disk import as_path
from jitreplay.table.ring import steps_added
from jitreplay.utils import nests
from jitreplay.utils.memory import format_bytes
from jitreplay.utils.messages import count_of, printable
from jitreplay.utils.progress import Progress


def _size(source: Folder) -> str:
    files = source.manifest.files
    return f"{format_bytes(sum(file.size for file in files))} in {count_of(len(files), 'file')}"


def _info(source: Folder) -> list[str]:
    """Say what a checkpoint holds, without reading all of its steps."""
    parts, config = checkpoint.peek(source, None, Progress(), check_all=False), source.manifest.description.config
    ring = parts.table.ring
    snapshot = parts.table.new_snapshot()
    snapshot.refresh()
    ended = sum(np.count_nonzero(ring.are_last(ids)) for ids in snapshot.slices())
    envs = "" if config.num_envs is None else f", in {config.num_envs:,} envs"
    facts: dict[str, Any] = {
        "checkpoint": source.path,
        "format": source.format,
        "size": _size(source),
        "steps": f"{count_held(ring):,} of {config.capacity:,}{envs}",
        "added": f"{steps_added(ring):,}",
        "sampled": f"{parts.reader.sampled:,}",
        "episodes": f"{ended:,} ended",
        "sampler": config.sampler,
        "views": ", ".join(map(repr, config.views)) or "none",
        "ends": config.ends,
        "output": f"{config.output} on {config.device}",
    }
    facts |= config.choices
    if not config.keep.keeps_order:
        del facts["episodes"]
    if parts.reader.is_gated:
        facts["not drawn"] = describe_gates(parts.reader.stats())
    if config.track_coverage:
        stats = parts.reader.stats()
        facts["coverage"] = f"{stats['never_sampled']:.1%} never sampled, {stats['evicted_unseen']:.1%} evicted unseen"
    fields = [f"  {nests.dotted(path)}: {spec}" for path, spec in nests.leaves(config.fields)]
    return [*(f"{name + ':':12}{value}" for name, value in facts.items()), "fields:", *fields]


def _verify(source: Folder) -> list[str]:
    """Check every byte of a checkpoint against its checksums, and every stored index."""
    with Progress(f"Verifying {source.path}", True) as progress:
        ring = checkpoint.peek(source, None, progress, check_all=True).table.ring
    return [f"OK: {source.path} is whole, with {count_held(ring):,} steps and {_size(source)}"]


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="jitreplay", description="Look at a replay buffer's checkpoint.")
    commands = top.add_subparsers(required=True, metavar="{info,verify}")
    for name, run in (("info", _info), ("verify", _verify)):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.add_argument("path", metavar="PATH", help="the folder that buffer.save() wrote")
        command.set_defaults(run=run)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    given = parser().parse_args(arguments)
    try:
        with checkpoint.open_folder(as_path(given.path or ".")) as source:
            print("\n".join(map(printable, given.run(source))))
    except (ValueError, OSError, MemoryError) as error:
        print(f"jitreplay: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
