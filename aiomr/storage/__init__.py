"""Publish a job's output whole or not at all, where it was asked for, without harm to any other file."""

from aiomr.storage.commit import Committer
from aiomr.storage.places import local_path

__all__ = ["Committer", "local_path"]
