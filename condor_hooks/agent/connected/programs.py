"""The main module of the agent's unpacked copy, which the startd's side of a connected node runs.

usage: python3 FOLDER MODULE [ARGUMENT]..., with a module such as connected.launcher
"""

import importlib
import sys

if __name__ == "__main__":
    importlib.import_module("condor_hooks.agent." + sys.argv[1]).main(sys.argv[2:])
