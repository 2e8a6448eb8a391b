"""What a local worker does first. It imports nothing heavy, so that this happens at once."""

import os
import signal
import threading
import time

WATCH_SECONDS = 0.2


def follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even in the middle of a chunk."""
    # Ctrl-C reaches the whole process group. The parent answers it, and ends the others.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os._exit(1)
