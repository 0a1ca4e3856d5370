"""Runs the module named by the first argument.

Unlike `python -m`, this keeps the current folder off `sys.path`, where a checkout
named after a vendor's package would hide the installed one.
"""

import runpy
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("logitdiff's workers need Python 3.8 or newer: choose one with --python")
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
