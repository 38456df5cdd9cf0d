class Error(RuntimeError):
    """A failure, with its `kind`, such as "Mismatch", and the global rank at fault, if one is known."""

    __module__ = "dist_rs"

    def __init__(self, message: str, kind: str = "Remote", peer: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.peer = peer
