"""What becomes of each step's record: it is appended to the file, or checked against it."""

import sys
from pathlib import Path

from ..._checkpoints import snapshots
from .diverging import difference_in
from .file import Reader, Record, Writer


class Appender:
    """On rank 0. It adds to a ledger only if this run goes on from it, and never hides the whole of another run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Writer | None = None
        self._earlier: Reader | None = None  # Until this run has a step that the file lacks.
        self._is_resumed = False
        self._next = 0
        self._failure: OSError | RuntimeError | None = None

    def take(self, record: Record, steps_before: int | None) -> None:
        """It numbers the record, if reproducible mode has not. `steps_before` is the optimizer's count, if any."""
        if self._failure is not None:  # The script has caught it, and gone on.
            raise self._failure
        try:
            self._take(record, steps_before)
        except (OSError, RuntimeError) as error:
            self._failure = error
            raise

    def _take(self, record: Record, steps_before: int | None) -> None:
        # In reproducible mode, a script can go back to an earlier step, or begin another run.
        if self._writer is None or (record.header.is_reproducible and record.step < self._next - 1):
            # The reader refuses any other kind of file.
            if self._path.exists() and (earlier := Reader(self._path)).steps:
                self._next = self._first_step_in(earlier, record, steps_before)
                self._earlier, self._is_resumed = earlier, self._next > earlier.steps[0]
            self._writer = self._writer or Writer(self._path)
            self._writer.lock()
        record.step = record.step if record.header.is_reproducible else self._next
        self._next = record.step + 1
        if self._earlier is not None and record.step in self._earlier:
            difference = difference_in(self._earlier[record.step], record, follows_agreement=False)
            self._writer.lock()
            keeper = snapshots.current_keeper()
            is_repeat = keeper is not None and keeper.has_recovered
            if difference is None:
                if is_repeat and record.step + 1 not in self._earlier:
                    print(f"isoshard: the repeated steps have the bits in {self._path}.", file=sys.stderr, flush=True)
                return
            if is_repeat:
                raise RuntimeError(
                    f"the recovered run (B) has left {self._path} (A), so the script keeps some state that a snapshot "
                    f"lacks. docs/snapshots.md lists what one holds.\n{difference.text()}"
                )
            if not self._is_resumed:
                raise self._of_another_run(difference.summary)
        self._earlier = None
        self._writer.append(record)

    def _first_step_in(self, earlier: Reader, record: Record, steps_before: int | None) -> int:
        weights, last = record.by_name("weights"), earlier[earlier.steps[-1]]
        counted = record.step if record.header.is_reproducible else steps_before
        if counted is not None and counted >= earlier.steps[0] and earlier.starts_from(counted, weights):
            return counted
        if not record.header.is_reproducible and (steps := list(earlier.steps_starting_from(weights))):
            # At a learning rate of 0, several steps start from the same weights.
            same = (step for step in steps if step in earlier and not difference_in(earlier[step], record, False))
            return next(same, steps[0])
        # A kill can leave a checkpoint that is ahead of the ledger.
        if counted is not None and counted > last.step and weights.keys() == last.by_name("weights").keys():
            seeds = [each.header.set_up.get("reproducible mode") for each in (last, record)]
            if last.header.is_reproducible and record.header.is_reproducible and seeds[0] != seeds[1]:
                raise self._of_another_run(f"It has {seeds[0]}, and this one has {seeds[1]}.")
            return counted
        raise self._of_another_run("This one does not go on from any of its steps.")

    def _of_another_run(self, evidence: str) -> RuntimeError:
        return RuntimeError(
            f"{self._path} is the ledger of another run. {evidence} Give this run a new file, or remove that one."
        )

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Replayer:
    """On rank 0."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader: Reader | None = None
        self._last: int | None = None

    def take(self, record: Record, steps_before: int | None) -> None:
        reader = self._reader = self._reader or Reader(self._path)
        if self._last is None and not record.header.is_reproducible:
            steps = list(reader.steps_starting_from(record.by_name("weights")))
            record.step = steps_before if steps_before in steps else next(iter(steps), 0)
        elif not record.header.is_reproducible:
            record.step = (self._last or 0) + 1
        if record.step not in reader and self._last is None:
            raise RuntimeError(
                f"{self._path} has no step {record.step}. Resume from a checkpoint of the steps that it has."
            )
        if record.step not in reader:
            verdict = f"is not in {self._path}, and was not checked"
        elif difference := difference_in(reader[record.step], record, self._last == record.step - 1):
            raise RuntimeError(f"the replay (B) has left {self._path} (A).\n{difference.text()}")
        else:
            verdict = f"has the bits in {self._path}"
        self._last = record.step
        print(f"isoshard: step {record.step} {verdict}.", file=sys.stderr, flush=True)

    def close(self) -> None:
        pass
