"""Stands in as the worker of `logitdiff.run`, and hands its streams to the calling process.

That process made a socket, which this one inherits through the command.
"""

import array
import os
import socket
import sys

VARIABLE = "LOGITDIFF_ENGINE_SOCKET"

if __name__ == "__main__":
    if VARIABLE not in os.environ:
        sys.exit("this engine lived inside a Python program: run that program again")
    link = socket.socket(fileno=int(os.environ[VARIABLE]))
    waiting, done = os.pipe()
    streams = array.array("i", [0, 1, 2, done])
    link.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, streams)])
    os.close(done)
    os.read(waiting, 1)
