"""Prints a list of requirements from pyproject.toml, one on a line, for `pip install -r`.

run     what twinpool needs to run
build   what it needs to be built with no index at hand
floors  the lowest version that each of `run` allows
"""

import re
import sys
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
run = settings["project"]["dependencies"]
lists = {
    "run": run,
    # scikit-build-core would ask the index for these two, where the system has none.
    "build": [*settings["build-system"]["requires"], "cmake", "ninja"],
    "floors": [re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in run],
}
print(*(line for name in sys.argv[1:] for line in lists[name]), sep="\n")
