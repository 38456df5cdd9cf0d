"""Collectives on NumPy arrays and CPU tensors, between Python and Rust ranks."""

from ._error import Error
from ._native import Group, Mapping, Place, Work, connect_jobs, init

__all__ = ["Error", "Group", "Mapping", "Place", "Work", "connect_jobs", "init"]
