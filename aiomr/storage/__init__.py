"""Publish a job's output whole or not at all, where it was asked for, without harm to any other file."""

from aiomr.staging.places import local_path
from aiomr.staging.publishing import Staging

__all__ = ["Staging", "local_path"]
