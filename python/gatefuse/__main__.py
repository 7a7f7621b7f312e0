"""`python -m gatefuse` and the script `gatefuse`, which run the command that came with the package."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from gatefuse import _native


def main() -> int:
    # An editable install keeps what was built apart from this file.
    prefix = Path(_native.__file__).parent
    if sys.argv[1:] == ["--prefix"]:
        print(prefix)
        return 0
    command = [str(prefix / "bin" / "gatefuse"), *sys.argv[1:]]
    if sys.platform != "win32":
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], command)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
