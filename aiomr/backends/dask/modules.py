"""The user's own modules as a zip file, from which workers on other hosts can import them."""

from __future__ import annotations

import hashlib
import sys
import zipfile
from pathlib import Path

from aiomr.shipping import is_local


def _sources() -> dict[str, bytes]:
    found: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and is_local(file)
            and not name.startswith("__")
            and Path(file).is_file()
        ):
            path, place = Path(file), Path(*name.split("."))
            if path.name == "__init__.py":  # all of a package, since functions may import the rest later
                found |= {str(place / each.relative_to(path.parent)): each for each in path.parent.rglob("*.py")}
            else:
                found[f"{place}.py"] = path
    return {name: found[name].read_bytes() for name in sorted(found)}


def zip_local_modules(folder: str) -> str:
    """Named by its content, so that workers keep their imports for as long as nothing changes."""
    sources = _sources()
    target = Path(folder, f"modules-{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}.zip")
    with zipfile.ZipFile(target, "w") as archive:
        for package in sorted({str(parent) for name in sources for parent in Path(name).parents[:-1]}):
            archive.mkdir(package)  # a package with no __init__.py is found only by this entry
        for name, source in sources.items():
            archive.writestr(name, source)
    return str(target)
