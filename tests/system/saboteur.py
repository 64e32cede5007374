"""`gpu-etl`, but at a given point it kills a process: saboteur.py PHASE STEP SIGNAL VICTIM ARGUMENTS...

A step is a report of progress in that phase; or in the commit, a file of the output that is moved or removed.
VICTIM is a process id, or 0 for this process. SABOTEUR_MEMORY has the job planned for workers of that many bytes.
"""

import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager

from gpu_etl.cli import main, progress
from gpu_etl.clusters import resources
from gpu_etl.job import execution
from gpu_etl.storage.location import Location

steps = itertools.count()


def step():
    if next(steps) == STEP:
        print("sabotaged", file=sys.stderr, flush=True)
        os.kill(VICTIM or os.getpid(), SIGNAL)
        time.sleep(0.1)


@contextmanager
def phase(reporter, title, estimated_bytes, plain=progress.TerminalReporter.phase):
    with plain(reporter, title, estimated_bytes) as advance:
        yield lambda *done: (title == PHASE and step(), advance(*done))


def commit(*arguments, plain=execution.commit):
    def stepping(action):
        def call(self, *target, **options):
            if "/_work/" not in (target or [self])[0].path:
                step()
            action(self, *target, **options)

        return call

    if PHASE == "commit":
        Location.move_to, Location.remove = stepping(Location.move_to), stepping(Location.remove)
    plain(*arguments)


if __name__ == "__main__":
    PHASE, STEP, SIGNAL, VICTIM = sys.argv[1], int(sys.argv[2]), signal.Signals[sys.argv[3]], int(sys.argv[4])
    progress.TerminalReporter.phase, execution.commit = phase, commit
    if memory := os.environ.get("SABOTEUR_MEMORY"):
        resources.usable = lambda limit: int(memory)
    del sys.argv[1:5]
    main()
