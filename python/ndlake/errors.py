"""What ndlake raises. The lake is then as it was, unless the message says otherwise."""


class Error(Exception):
    """The base of all ndlake errors."""


class InvalidError(Error, ValueError):
    """An argument, a query or a file makes no sense, or exceeds a limit."""


class ExistsError(InvalidError, FileExistsError):
    """A group exists where the caller has asked for a new one."""


class OutOfRangeError(Error, IndexError):
    """An index lies outside a tensor."""


class NotFoundError(Error, KeyError):
    """There is no such lake, tensor, version, tag or branch, or the version has expired."""

    def __str__(self) -> str:
        return str(self.args[0])


class ConflictError(Error):
    """Another writer or a clean-up got in the way. Doing the work again is safe."""

    #: Each tensor that both changed, with the origin and extent of the chunk if it was one.
    conflicts: list[tuple[str, tuple[list[int], list[int]] | None]] = []


class DamagedError(Error):
    """Stored data is missing or corrupt."""


class StorageError(Error, OSError):
    """The disk or the object store failed."""


class OutcomeUnknownError(StorageError):
    """The store failed at a moment when the commit may have landed."""
