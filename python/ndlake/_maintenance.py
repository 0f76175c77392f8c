"""The calls of a `Lake` that keep it small, quick and sound."""

import json
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from ndlake._convert import When
from ndlake._handle import Handle
from ndlake._native import Lake as NativeLake
from ndlake.errors import InvalidError

#: Into how many tasks a compaction is cut for an executor, by default.
_TASKS = 8


def _seconds(age: timedelta | float) -> float:
    if isinstance(age, str):
        raise TypeError(f"an age is a datetime.timedelta or a number of seconds, not the text {age!r}")
    return age.total_seconds() if isinstance(age, timedelta) else age


class Maintenance:
    """The part of `Lake` that maintains the lake. None of its calls makes a version, but for a refresh of views."""

    _handle: Handle
    _branch: str

    @property
    def _native(self) -> NativeLake:
        raise NotImplementedError

    def _settled(self) -> NativeLake:
        raise NotImplementedError

    def _writer(self) -> NativeLake:
        raise NotImplementedError

    def _number_of(self, version: When | None) -> int | None:
        raise NotImplementedError

    def maintain(self, *, grace: timedelta | float = timedelta(hours=24), dry_run: bool = False) -> dict[str, Any]:
        """Do whatever is due: refresh the branch's materialized views, expire by `retention`, compact and vacuum.

        Run it every night. It costs about what has changed since the last run. Without a retention it expires nothing.

        Args:
            grace: The grace period of the `vacuum`.
            dry_run: Whether to only report what each job would do to the lake as it is now.

        Returns:
            A report, as a dict:
            - `refreshed`: The names of the views that were stale.
            - `expired`: The numbers of the versions that this call dropped.
            - `expired_in`: A dict from the name of a tensor or a group to the versions from which only that was
              dropped.
            - `compacted`, `vacuumed`: Reports like those of `compact` and `vacuum`.

        Example:
            >>> lake = ndlake.open("lake")
            >>> for step in range(3):
            ...     version = lake.save({"x": np.full(2, step)})
            >>> lake.set_retention(keep_last=2)
            >>> lake.maintain()["expired"]
            [1]
        """
        return json.loads(self._writer().maintain(self._branch, _seconds(grace), dry_run))

    def set_retention(
        self, name: str = "", *, keep_last: int | None = None, older_than: timedelta | float | None = None
    ) -> None:
        """Store a rule in the lake by which `maintain` expires. It replaces an earlier rule for the same name.

        The limits are those of `expire`. Without either, the rule is removed.

        Args:
            name: The tensor or the group that the rule is for. By default it is for whole versions.
            keep_last: How many of the newest versions of each branch to keep. With a `name`, only the versions that
                changed it count.
            older_than: How long a version is kept after the next one was made, as a `timedelta` or in seconds.
        """
        self._settled().set_retention(name, keep_last, None if older_than is None else _seconds(older_than))

    def retention(self) -> dict[str, dict[str, Any]]:
        """List the rules that `set_retention` has stored.

        Returns:
            A dict from each rule's name to a dict of its `keep_last`, and its `older_than` as a `timedelta`. A limit
            that is not set is None. The rule for whole versions has the empty name.
        """
        rules = json.loads(self._native.retention())
        for rule in rules.values():
            if rule["older_than"] is not None:
                rule["older_than"] = timedelta(seconds=rule["older_than"])
        return rules

    def compact(
        self,
        *,
        link: Sequence[When] | None = None,
        materialize: bool = False,
        full: bool = False,
        dry_run: bool = False,
        executor: Any = None,
        tasks: int = _TASKS,
    ) -> dict[str, Any]:
        """Merge small files, and store the history so that the newest version is the quickest to read.

        The head of "main" is stored whole, and older versions become deltas. A run costs about what has changed since
        the last one, so a large file is not rewritten for the sake of a few chunks. Compaction makes no version, may be
        interrupted, and may run beside readers and writers. The files that it replaces stay until a `vacuum`.

        Args:
            link: A list of versions to store as a single delta from the head, so that they are quick to read too. The
                default is the tagged versions.
            materialize: Whether to copy the cells of linked files into the lake, which then no longer needs those
                files.
            full: Whether to look at the whole lake, and rewrite every file that could be improved, however large.
            dry_run: Whether to only report what would be rewritten.
            executor: An object with a `map` method, such as Dask's `Client`, whose workers rewrite the data.
            tasks: About how many tasks the executor gets. A task rewrites up to 1 GiB. This argument needs an
                `executor`.

        Returns:
            A report, as a dict:
            - `files_removed`, `bytes_removed`: The number and the size of the files that were replaced.
            - `files_added`, `bytes_added`: The number and the size of the new files. A dry run adds no files, and gives
              the size that the chunks would have.
            - `chunks_recoded`: The chunks whose history was encoded anew.
            - `rows_dropped`: The stored rows that no kept version needs.
            - `incomplete`: Whether work was left for the next run, because writers kept changing the same chunks.
        """

        def run(parts: list[bytes]) -> list[bytes]:
            results = list(executor.map(self._handle.run_compaction_task, parts))
            # Dask's `map` gives futures.
            return executor.gather(results) if hasattr(executor, "gather") else results

        if executor is None and tasks != _TASKS:
            raise InvalidError("tasks says into how many parts an executor's work is cut; give one, or leave tasks out")
        linked = None if link is None else [str(self._number_of(version)) for version in link]
        workers = None if executor is None else (tasks, run)
        return json.loads(self._settled().compact(linked, dry_run, materialize, full, workers))

    def relink(self, old: str | os.PathLike[str], new: str | os.PathLike[str], *, copied: bool = False) -> int:
        """Point the links of all versions to files that have moved. No version is made.

        Args:
            old: The folder or URL prefix where the linked files were.
            new: The folder or URL prefix where the files are now. Every file must be there.
            copied: Whether the files are copies, with other modification times or ETags. Only their sizes are then
                checked.

        Returns:
            The number of chunks whose links were changed.
        """
        return self._settled().relink(os.fspath(old), os.fspath(new), copied)

    def expire(
        self,
        name: str | None = None,
        *,
        keep_last: int | None = None,
        older_than: timedelta | float | None = None,
        dry_run: bool = False,
    ) -> dict[str, Any]:
        """Drop old versions, so that a later `vacuum` can free their space.

        Tagged versions, the heads of branches and their merge bases always stay. Give `keep_last`, `older_than` or
        both. With both, a version is dropped only if both rules drop it.

        Args:
            name: A tensor or a group. Only that is dropped from the old versions, and the rest of them stays.
            keep_last: How many of the newest versions of each branch to keep. With a `name`, only the versions that
                changed it count.
            older_than: How long a version is kept after the next one was made, as a `timedelta` or in seconds.
            dry_run: Whether to only report what would be dropped.

        Returns:
            A report, as a dict:
            - `expired`: The numbers of the versions that this call dropped, or from which it dropped `name`.
            - `rewritten`: A report like that of `compact`, on the files that held those versions.

        Example:
            >>> lake = ndlake.open("lake")
            >>> for step in range(3):
            ...     version = lake.save({"x": np.full(2, step)})
            >>> lake.expire(keep_last=1)["expired"]
            [1, 2]
        """
        age = None if older_than is None else _seconds(older_than)
        return json.loads(self._settled().expire(name, keep_last, age, dry_run))

    def vacuum(self, *, grace: timedelta | float = timedelta(hours=24), dry_run: bool = False) -> dict[str, Any]:
        """Delete the files that `compact` and `expire` have replaced, and those of crashed writers.

        Args:
            grace: Files that were begun or replaced within this time are spared. Give a `timedelta` or seconds. A write
                that takes longer than the grace period fails cleanly.
            dry_run: Whether to only report what would be deleted.

        Returns:
            A report, as a dict:
            - `files_deleted`: The data and metadata files that were deleted.
            - `log_files_deleted`: The entries and checkpoints of the Delta log that were deleted.
            - `bytes_deleted`: The size of all those files.
            - `files_spared`: The files that nothing needs, but that are within the grace period.
            - `uploads_aborted`: The unfinished multipart uploads that were aborted on S3.
        """
        return json.loads(self._settled().vacuum(_seconds(grace), dry_run))

    def features(self) -> dict[str, list[str]]:
        """List the lake's features, which are extensions of the format.

        Returns:
            A dict of lists of names:
            - `used`: The features that the lake uses. A release that lacks one of them refuses the lake.
            - `allowed`: The features that writers may use without being asked to.
            - `available`: The further features that `upgrade` would allow.
            - `delta`: The Delta table features that the lake's protocol lists.
        """
        return json.loads(self._native.features())

    def upgrade(self) -> list[str]:
        """Let writers use every feature of this release. An older release refuses the lake once it uses one.

        Returns:
            The names of the features that were not allowed before.
        """
        return self._settled().upgrade()

    def verify(self) -> dict[str, Any]:
        """Decode and check every chunk of every version that has not expired.

        Returns:
            A report, as a dict:
            - `versions`, `chunks`: How many versions and distinct chunks were checked.
            - `damage`: A list that is empty if the lake is sound. Each item is a dict with the `tensor`, the `region`
              and the `versions` that are affected, and the `cause`.
        """
        return json.loads(self._native.verify())

    def usage(self) -> dict[str, int]:
        """Measure the files that the lake uses, for all its versions together.

        Returns:
            A dict of counts:
            - `data_files`, `data_bytes`: The number and the size of the files that hold chunks.
            - `metadata_files`, `metadata_bytes`: The number and the size of the files that describe versions and
              tensors.
            - `fragments`: The data files under 32 MiB, which `compact` merges.
            - `foreign_files`: The files that another engine wrote, from which single chunks cannot be fetched.
        """
        return json.loads(self._native.usage())
