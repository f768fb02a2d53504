"""An OpenCL driver does not survive a fork: its threads stay in the parent, so any call in the child may hang."""

import ctypes
import os

_starter: int | None = None  # the process in which the drivers started


def note_start() -> None:
    global _starter
    _starter = _starter or os.getpid()


def is_inherited() -> bool:
    """Whether this process was forked from one in which the drivers had started."""
    return _starter not in (None, os.getpid())


def abandon(owner: object) -> None:
    """This keeps an object from ever being freed, even at exit, since freeing its buffers would call the driver."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
