from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Self, TypeAlias, final, overload

__all__ = ["Group", "Mapping", "Place", "Work", "connect_jobs", "distctl", "free_port", "init", "launch"]

# A contiguous NumPy array, CPU tensor or other buffer. Shapes are ignored, and counts are in elements.
_Array: TypeAlias = Any
_Counts: TypeAlias = Sequence[int] | None
_Label: TypeAlias = int | str | None
_Op: TypeAlias = Literal["sum", "product", "min", "max", "avg", "and", "or", "xor"]

def init(
    *, rank: int | None = None, world_size: int | None = None, store: Any = None, **settings: object
) -> Group:
    """Joins the job that launched this process. `store` is one of PyTorch's; settings are those of dist.toml."""

def connect_jobs(
    own: Group, address: str, secret: str, *, rank: int, world_size: int, **settings: object
) -> Group:
    """Forms a world with ranks of other jobs, at an address on the host of its rank 0."""

@final
class Work:
    """A started call. Leave its arrays alone until it has ended. Dropping it cancels a receive."""

    def wait(self, timeout: float | None = None) -> tuple[int, int] | None:
        """Returns the sender and the count for `recv_any`. The call goes on after this timeout or Ctrl-C."""
    def is_done(self) -> bool: ...
    def cancel(self) -> bool:
        """Withdraws a receive that has not matched, and says whether it did."""

@final
class Group:
    """One rank's handle on a set of ranks. All make the same collectives in the same order."""

    @property
    def name(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int:
        """Among the job's ranks on this node."""
    @property
    def members(self) -> list[int]:
        """The global rank of each rank."""
    def with_timeout(self, seconds: float) -> Group: ...
    def subgroup(self, name: str, ranks: Sequence[int]) -> Group:
        """Only those ranks make the call."""
    def split(self, name: str, colour: int, key: int = 0) -> Group:
        """Every rank makes the call."""
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def _refuse(self, operation: str, why: str) -> NoReturn: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def all_reduce(
        self, array: _Array, op: _Op = "sum", *, label: _Label = None, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def all_reduce(
        self, array: _Array, op: _Op = "sum", *, label: _Label = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def reduce(
        self, array: _Array, root: int, op: _Op = "sum", *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def reduce(self, array: _Array, root: int, op: _Op = "sum", *, async_op: Literal[True]) -> Work: ...
    @overload
    def broadcast(
        self, array: _Array, root: int, *, label: _Label = None, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def broadcast(
        self, array: _Array, root: int, *, label: _Label = None, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def all_gather(
        self,
        input: _Array,
        output: _Array,
        counts: _Counts = None,
        *,
        label: _Label = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def all_gather(
        self,
        input: _Array,
        output: _Array,
        counts: _Counts = None,
        *,
        label: _Label = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def reduce_scatter(
        self,
        input: _Array,
        output: _Array,
        op: _Op = "sum",
        counts: _Counts = None,
        *,
        label: _Label = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        input: _Array,
        output: _Array,
        op: _Op = "sum",
        counts: _Counts = None,
        *,
        label: _Label = None,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def gather(
        self, input: _Array, output: _Array | None, root: int, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def gather(self, input: _Array, output: _Array | None, root: int, *, async_op: Literal[True]) -> Work: ...
    @overload
    def scatter(
        self, input: _Array | None, output: _Array, root: int, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def scatter(
        self, input: _Array | None, output: _Array, root: int, *, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def all_to_all(
        self,
        input: _Array,
        output: _Array,
        input_counts: _Counts = None,
        output_counts: _Counts = None,
        *,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def all_to_all(
        self,
        input: _Array,
        output: _Array,
        input_counts: _Counts = None,
        output_counts: _Counts = None,
        *,
        async_op: Literal[True],
    ) -> Work: ...
    @overload
    def send(self, array: _Array, to: int, tag: int = 0, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def send(self, array: _Array, to: int, tag: int = 0, *, async_op: Literal[True]) -> Work: ...
    @overload
    def recv(self, array: _Array, source: int, tag: int = 0, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def recv(self, array: _Array, source: int, tag: int = 0, *, async_op: Literal[True]) -> Work: ...
    @overload
    def recv_any(
        self, array: _Array, tag: int = 0, *, async_op: Literal[False] = False
    ) -> tuple[int, int]: ...
    @overload
    def recv_any(self, array: _Array, tag: int = 0, *, async_op: Literal[True]) -> Work: ...

@final
class Mapping:
    """Which ranks form each attention, dense and MoE group. Sizes are named as `attn_tp`, axes as "attn.tp"."""

    def __new__(cls, world_size: int, **sizes: int | None) -> Self: ...
    @property
    def world_size(self) -> int: ...
    def size(self, axis: str) -> int: ...
    def groups(self, axis: str) -> list[list[int]]: ...
    def place(self, rank: int) -> Place: ...

@final
class Place:
    """One rank's part in a mapping."""

    @property
    def node_rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def device_index(self) -> int: ...
    def coordinate(self, axis: str) -> int: ...
    def group(self, axis: str) -> list[int]: ...
    def share(self, axis: str, count: int) -> range: ...
    def layers(self, count: int) -> range: ...

def distctl(own_words: int) -> int: ...
def launch(
    command: Sequence[str], ranks: int, node: tuple[int, int], master: tuple[str, int]
) -> tuple[int | None, int, str]: ...
def free_port(port_range: str | None) -> int: ...
