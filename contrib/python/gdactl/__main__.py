"""Starts the gdactl command that the package carries."""

import os
import signal
import sys

from ._library import PREFIX


def main() -> None:
    # Python ignores these, and the command and its ranks would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    command = str(PREFIX / "bin/gdactl")
    os.execv(command, [command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
