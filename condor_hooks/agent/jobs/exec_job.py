"""What a condor_starter on the node runs: it executes the job in its own place, or notes why it cannot.

usage: exec_job.py COMMAND_FILE ERRNO_FILE
"""

import marshal
import os
import signal
import sys

if __name__ == "__main__":
    with open(sys.argv[1], "rb") as command:
        argv, environment = marshal.load(command)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(argv[0], argv, environment)
    except OSError as error:
        with open(sys.argv[2], "w") as note:
            note.write(str(error.errno))
