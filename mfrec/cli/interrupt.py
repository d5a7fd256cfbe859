"""Stopping within a second on Ctrl-C or SIGTERM."""

import contextlib
import os
import signal
import socket
import threading
import time

STATUS = 130
_GRACE = 0.8  # seconds for an orderly stop


def stop_promptly() -> None:
    """Both signals raise KeyboardInterrupt. If the main thread is held up in native code, a watchdog ends the process.

    That is safe because every file is written under a temporary name.
    """
    signals = (signal.SIGINT, signal.SIGTERM)
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    for number in signals:
        signal.signal(number, signal.default_int_handler)

    def watch() -> None:
        while reader.recv(1)[0] not in signals:
            pass
        time.sleep(_GRACE)
        with contextlib.suppress(OSError):
            os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")  # the progress bar hides the cursor
        os._exit(STATUS)

    threading.Thread(target=watch, daemon=True).start()
