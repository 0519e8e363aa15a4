"""`aiomr lzo-index`: indexes .lzo files, so that several tasks can read one."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from aiomr.codecs import Damaged
from aiomr.codecs.lzop import INDEX_SUFFIX, Lzop
from aiomr.errors import InputError, InputNotFound, printable
from aiomr.storage.files import File
from aiomr.storage.listing import list_files


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="aiomr lzo-index", description="Write FILE.lzo.index beside each file, so that jobs can split it."
    )
    parser.add_argument("files", metavar="FILE", nargs="+", help=".lzo files, or folders or globs that hold them")
    for given in parser.parse_args(argv).files:
        paths = [path for path, _ in list_files([given]) if path == given or path.lower().endswith(Lzop.suffix)]
        if not paths:
            raise InputNotFound(f"there is no {Lzop.suffix} file in {given}")
        for path in paths:
            try:
                blocks = Lzop().write_index(File(path))
            except Damaged as error:
                raise InputError(f"{path} cannot be indexed: {error}") from None
            print(printable(f"{path}{INDEX_SUFFIX}: {blocks} block{'s' * (blocks != 1)}"))
    return 0
