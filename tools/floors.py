"""Prints pip's requirements for Treadle and its extras, each at the lowest version that it declares.

The `lint` extra is left out, since its tools need a later Rich than Treadle does.

python tools/floors.py > floors.txt && pip install -r floors.txt
"""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


def at_floor(requirement):
    """`name>=1.2,<2; marker` becomes `name==1.2; marker`."""
    found = re.fullmatch(r"([^<>=;]+)[>=]=([\w.]+)[^;]*(;.*)?", requirement)
    if not found:
        raise SystemExit(f"`{requirement}` has no floor; write it as `name>=version`")
    return f"{found[1]}=={found[2]}{found[3] or ''}"


def main():
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    groups = [project["dependencies"], *(group for name, group in extras.items() if name != "lint")]
    others = (each for group in groups for each in group if not each.startswith(f"{project['name']}["))
    print(*dict.fromkeys(map(at_floor, others)), sep="\n")


if __name__ == "__main__":
    main()
