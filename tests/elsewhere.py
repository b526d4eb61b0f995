"""Show jitreplay the standard library of another system, and use its core. Importing this doesn't import jitreplay."""

import builtins
import contextlib
import hashlib
import io
import os
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np

# For each system, the modules that it lacks, and the names that it lacks in others.
MODULES = {"win32": {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}, "darwin": set()}
NAMES = {
    "win32": {
        "os": r"fork|register_at_fork|posix_.*|sched_.*|p(read|write)v?|readv|writev|sendfile|sysconf|f?statvfs|uname"
        r"|gete?[ug]id|getloadavg|killpg|setsid|lockf|fdatasync|sync|memfd_create|copy_file_range|set_blocking"
        r"|O_(NOFOLLOW|NONBLOCK|DIRECTORY|DIRECT|CLOEXEC|SYNC|DSYNC|TMPFILE)|POSIX_.*",
        "mmap": r"(MAP|MADV|PROT)_.*",
        "signal": r"SIG(KILL|HUP|ALRM|CHLD|PIPE|QUIT|STOP|CONT|BUS|USR.)|pthread_.*|alarm|setitimer",
    },
    "darwin": {
        "os": r"posix_f.*|POSIX_F.*|sched_.etaffinity|fdatasync|memfd_create|copy_file_range|O_(DIRECT|TMPFILE)",
        "mmap": r"MADV_(NO)?HUGEPAGE|MAP_(POPULATE|NORESERVE)",
    },
}
F_FULLFSYNC = 51  # as macOS numbers it. Linux refuses that, as some of macOS's file systems do.


def open_no_folder(path, *rest):
    if os.path.isdir(path):
        raise PermissionError(path)
    return os.open(path, *rest)


def pretend(platform):
    """Only jitreplay's own imports are changed, since Numba and numpy must go on working with this system."""
    real_import = builtins.__import__
    own = {"sys": {"platform": platform}, "fcntl": {"F_FULLFSYNC": F_FULLFSYNC}}
    if platform == "win32":
        own["os"] = {"open": open_no_folder}

    def import_there(name, scope=None, *rest, **named):
        is_ours = (scope or {}).get("__name__", "").startswith("jitreplay")
        if is_ours and name in MODULES[platform]:
            raise ModuleNotFoundError(f"{platform} has no module {name!r}")
        module = real_import(name, scope, *rest, **named)
        if not is_ours or name not in own | NAMES[platform]:
            return module

        def look_up(attribute):
            if re.fullmatch(NAMES[platform].get(name, ""), attribute):
                raise AttributeError(f"{platform} has no {name}.{attribute}")
            return getattr(module, attribute)

        reduced = types.ModuleType(name)
        vars(reduced).update(own.get(name, {}), __getattr__=look_up)
        return reduced

    def hide_files(event, arguments):
        if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(arguments[0])

    builtins.__import__ = import_there
    sys.addaudithook(hide_files)


def steps(count):
    """Episodes of 10 steps. A thousand of them take more than a huge page, above which memory is mapped."""
    time = np.arange(count)
    frames = (np.arange(count + 4)[:, None, None] + np.arange(32 * 32).reshape(32, 32)).astype(np.uint8)
    stacks = np.stack([frames[i : i + count + 1] for i in range(4)], axis=1)
    columns = {"obs": stacks[:-1], "next_obs": stacks[1:], "reward": time / 4, "terminated": time % 10 == 9}
    goals = {"achieved_goal": time, "next_achieved_goal": time + 1, "desired_goal": -time}
    return columns | goals | {"truncated": time < 0}


def near(achieved, desired):
    return (achieved == desired).astype(np.float32)


def use_the_core(folder):
    """A digest of the batches from every sampler, view and kind of frames, and from their copies."""
    import jitreplay as jr
    from jitreplay.diagnostics.cli import main

    digest, columns = hashlib.sha256(), steps(1000)
    choices = [
        (jr.Uniform(), [], {}),
        (jr.Prioritized(), [jr.NStep(3, gamma=0.5)], {"obs": jr.Frames()}),
        (jr.Ranked(), [jr.Sequence(4, edges="pad")], {"obs": jr.Frames(compress=True)}),
        (jr.Epochs(), [jr.Hindsight(near, terminated_fn=None)], {}),
    ]
    for number, (sampler, views, fields) in enumerate(choices):
        buffer = jr.ReplayBuffer(1000, fields, sampler=sampler, views=views, output="numpy", seed=0)
        buffer.extend(columns)
        buffer.save(path := Path(folder, str(number)))
        buffer.add({name: column[0] for name, column in columns.items()})
        buffer.update_priorities(buffer.sample(8).ids, np.arange(8))
        buffer.save(path)
        copies = (
            jr.load(path, views=views),
            jr.load(path, views=views, capacity=500),
            pickle.loads(pickle.dumps(buffer)),
        )
        for each in (buffer, buffer.reader(seed=1), *copies):
            for batch in each.batches(64, count=2, prefetch=1):
                for array in (batch.ids, batch.weights, *dict(batch).values()):
                    digest.update(array.tobytes())
        assert jr.audit(buffer).steps == 1000
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["verify", str(path)]) == 0
    return digest.hexdigest()


def use_files(folder):
    """What each feature that maps files gives back, or why it is refused."""
    import jitreplay as jr

    def filled(storage):
        buffer = jr.ReplayBuffer(1000, storage=storage, output="numpy")
        buffer.extend(steps(1000))
        return buffer

    for make in (
        lambda: filled(jr.Shared(folder)),
        lambda: filled(jr.Mapped(Path(folder, "mapped"))),
        lambda: jr.load(Path(folder, "0"), mmap=True),
    ):
        try:
            with make() as buffer:
                yield f"reward {buffer.get([998]).reward[0]}"
        except ValueError as error:
            yield str(error)
