"""`aiomr lzo-index`: indexes .lzo files, so that several tasks can read one."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from aiomr.cli.inputs import add_storage_flag
from aiomr.codecs import Damaged
from aiomr.codecs.lzop import INDEX_SUFFIX, Lzop
from aiomr.errors import InputError, InputNotFound, printable
from aiomr.storage.access import Storage
from aiomr.storage.files import File
from aiomr.storage.listing import list_files


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="aiomr lzo-index", description="Write FILE.lzo.index beside each file, so that jobs can split it."
    )
    parser.add_argument("files", metavar="FILE", nargs="+", help=".lzo files, or folders or globs that hold them")
    add_storage_flag(parser.add_argument, "--storage-option", "for URLs, an option of fsspec; may be repeated")
    arguments = parser.parse_args(argv)
    storage = Storage(arguments.storage_options)
    for given in map(storage.admit, arguments.files):
        listed = list_files([given], storage=storage)
        paths = [path for path, _ in listed if path == given or path.lower().endswith(Lzop.suffix)]
        if not paths:
            raise InputNotFound(f"there is no {Lzop.suffix} file in {given}")
        for path in paths:
            try:
                blocks = Lzop().write_index(File(path))
            except Damaged as error:
                raise InputError(f"{path} cannot be indexed: {error}") from None
            print(printable(f"{path}{INDEX_SUFFIX}: {blocks} block{'s' * (blocks != 1)}"))
    return 0
