"""paused.py POINT ARGUMENT...: the command, stopping at POINT until its stdin is closed.

It prints "paused" on stopping, and "stopping" when it begins to wait for the threads of -j.
"""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from ckptconv._cli import main
from ckptconv._operations import steps
from ckptconv._streaming import atomic

POINT = sys.argv.pop(1)
seen = set()


def reach(point):
    if point == POINT and threading.get_ident() not in seen:
        seen.add(threading.get_ident())
        os.write(1, b"paused\n")
        os.read(0, 1)


def write_sections(sections, file, clamp, advance, kept, real=steps.write_sections):
    def step(size):
        reach("writing")
        advance(size)

    real(sections, file, clamp, step, kept)


def fsync(handle, real=os.fsync):
    reach("syncing")
    real(handle)


def replace(old, new, real=os.replace):
    what = "report" if str(new).endswith(".report.json") else "output"
    reach(f"before-{what}")
    real(old, new)
    reach(f"after-{what}")


def move(old, new, real=shutil.move):
    """A folder that is there already gets its new files one by one."""
    is_new = old.parent.suffix == ".partial"
    reach("before-output" if is_new else "")
    real(old, new)
    reach("filling" if is_new else "")


def commit(staged, real=atomic.Staged.commit):
    real(staged)
    reach("after-output" if staged.final.is_dir() else "")


def rmtree(path, real=shutil.rmtree, **options):
    reach("tidying")
    real(path, **options)


def shutdown(pool, *arguments, real=ThreadPoolExecutor.shutdown, **options):
    if "-j" in sys.argv and threading.current_thread() is threading.main_thread():
        os.write(1, b"stopping\n")
    real(pool, *arguments, **options)


steps.write_sections, os.fsync, os.replace, shutil.rmtree = write_sections, fsync, replace, rmtree
ThreadPoolExecutor.shutdown, shutil.move, atomic.Staged.commit = shutdown, move, commit
main()
