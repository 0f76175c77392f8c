"""The errors that ndlake raises. Each is also available as `ndlake.NAME`.

After an error the lake is as it was, unless the message says otherwise. Ctrl-C raises `KeyboardInterrupt`, with a note
if it came too late to stop a commit. A failure in the background, such as that of a checkpoint of the Delta log, goes
to the logger named "ndlake".
"""


class Error(Exception):
    """The base of all ndlake errors."""


class InvalidError(Error, ValueError):
    """An argument, a query or a file makes no sense or exceeds a limit, or the lake needs a newer release."""


class BadFileError(InvalidError):
    """A file that was to be read is corrupt, or is in no format that ndlake reads. Other files may be sound."""


class MismatchError(InvalidError):
    """New cells do not fit the stored ones: their shape, dtype, labels or units differ."""


class QueryError(InvalidError):
    """An SQL statement is wrong."""


class ExistsError(InvalidError, FileExistsError):
    """A write would overwrite something that the caller did not ask to replace.

    A new tag, branch, table or view raises this error when its name is taken, and an insert when its label is.
    `ndlake.xarray.write` raises it when `mode="w-"` finds that the group exists. `save` and
    `ndlake.torch.Writer` raise it when a key would displace a tensor that was not saved under that key.
    """


class OutOfRangeError(Error, IndexError):
    """An index lies outside a tensor."""


class NotFoundError(Error, KeyError):
    """There is no such lake, tensor, version, tag or branch, or the version has expired."""

    def __str__(self) -> str:
        return str(self.args[0])


class ConflictError(Error):
    """Another writer or a clean-up got in the way, or a file changed while it was imported.

    Nothing was committed, so it is safe to do the work again.

    Attributes:
        conflicts: A list with a pair `(name, region)` for each place that both writers changed. `name` is the tensor's.
            `region` is the `(origin, extent)` of a chunk, or None if the conflict is not about one chunk.
    """

    #: Each tensor that both changed, with the origin and extent of the chunk if it was one.
    conflicts: list[tuple[str, tuple[list[int], list[int]] | None]] = []


class DamagedError(Error):
    """Stored data is missing or corrupt, or a linked file is missing or has changed.

    `Lake.verify` lists the tensors and versions that are affected.
    """


class StorageError(Error, OSError):
    """The disk or the object store failed."""


class OutcomeUnknownError(StorageError):
    """The store failed at a moment when the commit may have landed.

    Look at `Lake.log` after a `Lake.refresh`. A commit that has an idempotency key can simply be repeated.
    """
