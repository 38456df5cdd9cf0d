"""The `distctl` command."""

import os
import signal
import sys

from . import _native


def restore_signals() -> None:
    """Python's handler would never run, and ranks would inherit what it ignores."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def main() -> int:
    restore_signals()
    os.environ.setdefault("PYTHON_EXEC", sys.executable)
    return _native.distctl(len(sys.orig_argv) - len(sys.argv) + 1)
