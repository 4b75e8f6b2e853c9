"""Prints the requirements of Treadle and its tests, from pyproject.toml.

Given a file's name, it writes there only those for the system that runs it, and without their markers, so
that another system's pip can fetch them.
"""

import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def of_extra(name):
    for requirement in PROJECT["optional-dependencies"][name]:
        package, _, extras = requirement.partition("[")
        if package == PROJECT["name"]:
            for extra in extras.rstrip("]").split(","):
                yield from of_extra(extra.strip())
        else:
            yield requirement


def for_this_system(requirements):
    from packaging.markers import Marker

    for requirement in requirements:
        package, _, marker = requirement.partition(";")
        if not marker or Marker(marker.strip()).evaluate():
            yield package


if __name__ == "__main__":
    requirements = [*PROJECT["dependencies"], *of_extra("test")]
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_text("\n".join(for_this_system(requirements)), encoding="utf-8")
    else:
        print(*requirements, sep="\n")
