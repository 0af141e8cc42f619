"""`client.py SOCKET ARGS...` runs `python ARGS...` on the fork server, and exits with the same status."""

import json
import os
import signal
import socket
import sys

connection = socket.socket(socket.AF_UNIX)
connection.connect(sys.argv[1])
request = json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode()  # noqa: PTH109
socket.send_fds(connection, [len(request).to_bytes(4)], [0, 1, 2])
connection.sendall(request)

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: connection.sendall(bytes([number]), socket.MSG_NOSIGNAL))
exit_code = int(connection.makefile().readline())
if exit_code < 0:
    if exit_code != -signal.SIGKILL:
        signal.signal(-exit_code, signal.SIG_DFL)
    signal.raise_signal(-exit_code)
sys.exit(exit_code)
