"""Lets a script that a test runs interrupt itself."""

import os
import signal
import sys


def press_ctrl_c():
    """On Windows `os.kill` would end the process. A console there raises the signal in another thread."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)
