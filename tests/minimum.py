"""Runs tests under Python 3.9, with the oldest release of each dependency that setup.cfg allows and the index has.

Usage: python tests/minimum.py FOLDER PYTEST_ARGUMENT..., where FOLDER is for a new virtual environment.
"""

import configparser
import os
import subprocess
import sys

from e2e import apps

TEST_TOOLS = ["dirq", "hypothesis", "pytest", "pytest-xdist"]
# The oldest jinja2 and matplotlib set no upper bound on these, and cannot be imported with later ones.
CONTEMPORARIES = ["markupsafe<2.1", "numpy<2"]


def main(folder, *arguments):
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    declared = (setup["options"]["install_requires"] + setup["options.extras_require"]["plots"]).split()
    python = apps.install("python-minimum") / "python"
    subprocess.run(["uv", "venv", "--quiet", "--clear", "--python", python, folder], check=True)
    install = ["uv", "pip", "install", "--python", folder]
    subprocess.run([*install, "--resolution", "lowest-direct", *declared], check=True)
    subprocess.run([*install, "--quiet", *TEST_TOOLS, *CONTEMPORARIES], check=True)
    os.execv(f"{folder}/bin/python", [f"{folder}/bin/python", "-m", "pytest", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
