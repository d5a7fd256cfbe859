"""Listening, and stopping."""

import ipaddress
import socket
import threading
from collections.abc import Callable

import uvicorn

from mfrec.errors import InputError, speaking_flags
from mfrec.serve.app import make_app
from mfrec.serve.guards import WithDeadline
from mfrec.serve.holder import Files, Holder

Log = Callable[[str], None]


def run(files: Files, host: str, port: int, log: Log, log_request: Log | None = None) -> None:
    """Serve until a signal arrives. Messages name the keys of a request, and not flags."""
    with speaking_flags(False):
        holder, stop = Holder(files, log), threading.Event()
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        # Accepted sockets inherit this. Without it, a reply's body waits 40 ms for its header to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = listener.getsockname()[:2]
        hosts = [host, address, "localhost"] if ipaddress.ip_address(address).is_loopback else []
        app = make_app(holder, hosts, log_request)
        for watch in holder.watches:
            threading.Thread(target=watch.run, args=(stop,), daemon=True).start()
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log(f"Serving {files.model} at {url}. Its documentation is at {url}/docs.")
        try:
            uvicorn.Server(uvicorn.Config(app, http=WithDeadline, ws="none", log_level="warning")).run([listener])
        finally:
            stop.set()
