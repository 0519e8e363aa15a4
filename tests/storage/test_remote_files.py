"""A `File` in a store keeps the promises of one on a disk."""

import math
import pickle

import pytest
from support.object_store import SECRET

from aiomr.storage import stores
from aiomr.storage.access import Storage
from aiomr.storage.files import File


def test_a_file_is_written_copied_read_and_removed_despite_faults(bucket, tmp_path):
    storage = Storage(bucket.options)
    one, two, local = storage.file(bucket.url("a/one")), storage.file(bucket.url("two")), File(tmp_path / "local")
    faults = [bucket.fault(action, method) for action, method in [("503", "PUT"), ("drop", "HEAD"), ("cut", "GET")]]
    with one.create() as stream:
        stream.write(b"some bytes")
    one.copy_to(two)
    two.copy_to(local)
    with one.replacement() as new, new.create() as stream:
        stream.write(b"new")
    local.copy_to(one.with_suffix(".old"))
    two.remove()
    assert bucket.contents() == {"a/one": b"new", "a/one.old": b"some bytes"}
    assert (one.size(), one.exists(), two.exists(), File(one) is one) == (3, True, False, True)
    assert all(fault.hits for fault in faults)
    assert SECRET.encode() not in pickle.dumps(one)


@pytest.mark.parametrize("create", ["create", "create_for_arrow"])
def test_an_exception_leaves_no_half_written_object(bucket, create):
    with pytest.raises(KeyError), getattr(Storage(bucket.options).file(bucket.url("a")), create)() as stream:
        stream.write(b"half")
        raise KeyError
    assert bucket.keys() == []


def test_a_lasting_fault_is_an_error_with_no_cause(bucket, monkeypatch):
    monkeypatch.setattr(stores, "PAUSES", (0,))
    bucket.fault("500", times=math.inf)
    with pytest.raises(stores.StoreUnavailable, match="failed 2 times") as raised:
        Storage(bucket.options).file(bucket.url("a")).size()
    assert raised.value.__cause__ is raised.value.__context__ is None
