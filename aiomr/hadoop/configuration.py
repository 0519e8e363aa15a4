"""Read Hadoop's XML configuration files.

A `<property>` may stand at any depth. It gives its `name`, `value` and `final` as elements or as attributes.
An `<xi:include href=...>` stands for the properties of another file, or of its `<xi:fallback>` if there is no such
file. Namespaces do not matter.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from aiomr.errors import UsageError
from aiomr.hadoop.paths import local_path
from aiomr.storage.urls import from_file_url


class Property(NamedTuple):
    name: str
    value: str | None  # None leaves the property as it was
    is_final: bool  # later entries may not change it


def read_configuration(path: str, including: tuple[str, ...] = ()) -> Iterator[Property]:
    """Read the entries of a file, in order. `including` lists the files whose includes have led to this one."""
    if (real := os.path.realpath(path)) in including:
        raise UsageError(f"the configuration file {path} includes itself. Remove that include")
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"the configuration file {path} cannot be read: {error}") from None
    return _entries([root], path, (*including, real))


def _entries(elements: Iterable[ElementTree.Element], path: str, including: tuple[str, ...]) -> Iterator[Property]:
    for element in elements:
        if _tag(element) == "property":
            yield from _property(element)
        elif _tag(element) == "include" and (href := element.get("href")):
            target = os.path.join(os.path.dirname(path), local_path(from_file_url(href), UsageError))
            fallbacks = [child for child in element if _tag(child) == "fallback"]
            if fallbacks and not os.path.exists(target):
                yield from _entries(fallbacks, path, including)
            else:
                yield from read_configuration(target, including)
        else:
            yield from _entries(element, path, including)


def _property(element: ElementTree.Element) -> Iterator[Property]:
    """Yield the entry, if it has a name. Hadoop ignores an empty element, but takes an empty attribute as a value."""
    fields = element.attrib | {_tag(child): text for child in element if (text := "".join(child.itertext()))}
    if name := fields.get("name", "").strip():
        yield Property(name, fields.get("value"), fields.get("final") == "true")


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]
