"""Ranks that Ray starts, and groups of actors that it has started."""

from ._collective import create_group, register
from ._job import run

__all__ = ["create_group", "register", "run"]
