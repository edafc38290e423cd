"""The numbered steps in a folder, and which of them are one run's. Each step's manifest names its run."""

import contextlib
import os
import re
import secrets
import weakref
from pathlib import Path
from typing import NamedTuple

from torch import nn

from .storage import home_at
from .storage.home import DATA_SUFFIX, LOCK, METADATA, RETIRED, contents_of, manifests_among, stagings_among, was_saved
from .storage.locations import Location, Remote, flush, names_in, real_name, require_reachable, subfolders_in

_MOST_FOLDERS_SEARCHED = 200


class _Load(NamedTuple):
    """Where a model's last load came from."""

    folder: str = ""
    run: str | None = None
    step: str = ""  # The subfolder's name.
    leaves_optimizer: bool = False
    is_resume: bool = False  # Once that is settled, later steps do not change it.


_loaded: "weakref.WeakKeyDictionary[nn.Module, _Load]" = weakref.WeakKeyDictionary()


def name_of(step: int) -> str:
    return f"step-{step:08}"


def steps_in(folder: Location) -> dict[int, Location]:
    """The numbered subfolders, newest first."""
    found = [(int(match[1]), name) for name in names_in(folder) if (match := re.fullmatch(r"step-([0-9]+)", name))]
    return {step: folder / name for step, name in sorted(found, reverse=True) if name == name_of(step)}


def finished_in(folder: Location, after: int = -1) -> dict[int, Location]:
    """The steps whose save has ended, newest first. Some may have been damaged since, or be links to nowhere."""
    later = {step: path for step, path in steps_in(folder).items() if step > after}
    broken = {step for step, path in later.items() if _is_link(path) and not os.path.exists(str(path))}
    return {step: path for step, path in later.items() if step in broken or was_saved(contents_of(path))}


def note_load(modules: list[nn.Module], path: Location, run: str | None, leaves_optimizer: bool) -> None:
    """A script may also resume by giving `load` a step, or a link to one."""
    is_step = re.fullmatch(r"step-[0-9]+", path.name) or isinstance(path, Remote)
    step = path if is_step else Path(os.path.realpath(str(path)))
    for module in modules:
        _loaded[module] = _Load(real_name(step.parent), run, step.name, leaves_optimizer)


class Run:
    """Only rank 0's changes the storage."""

    def __init__(self, folder: Location) -> None:
        self.name = secrets.token_hex(6)
        self.damaged: set[int] = set()  # The steps that a load has passed over.
        self._folder = folder
        self._claimed: set[int] = set()  # Steps whose save has begun, and perhaps failed.
        self._foreign: set[int] = set()  # Steps with nothing to remove, which may be too many to list at each save.
        self._owners: dict[int, tuple[object, str | None]] = {}

    def follow(self, modules: list[nn.Module], is_resume: bool = False) -> None:
        """If the model was resumed from this folder, this is the run that saved it."""
        loads = {module: _loaded.get(module, _Load()) for module in modules}
        (folder, name), *others = {(load.folder, load.run) for load in loads.values()}
        if name is None or others or folder != real_name(self._folder):
            return
        if is_resume or all(load.is_resume or self._is_plainly_resume(load) for load in loads.values()):
            self.name, self._foreign = name, set()
            _loaded.update({module: load._replace(is_resume=True) for module, load in loads.items()})

    def _is_plainly_resume(self, load: _Load) -> bool:
        """A new job may start from an older step, or from the weights alone."""
        newest = next(iter(finished_in(self._folder).values()), None)
        return not load.leaves_optimizer and newest is not None and newest.name == load.step

    def steps_to_resume_from(self) -> list[int]:
        """Newest first. It is empty only if nothing suggests that the run has been saved."""
        self.damaged.clear()
        if steps := list(finished_in(self._folder)):
            return steps
        require_reachable(self._folder)
        if (found := _checkpoint_within(self._folder)) is not None:
            raise RuntimeError(
                f"{self._folder} has no step such as {name_of(100)}, but {found} is a checkpoint. Load that with "
                "isoshard.load, or give Checkpoints the folder that holds the steps. For a new run, give a new folder."
            )
        return []

    def require_no_steps(self) -> None:
        """The other ranks call it, once rank 0 has found none."""
        if steps := finished_in(self._folder):
            raise RuntimeError(
                f"{self._folder} has step {max(steps)}, which rank 0 does not see. Give all ranks the same folder, on "
                "storage that every host has mounted."
            )

    def pass_over(self, step: int, earlier: int) -> None:
        """`step` is damaged. Raises if `earlier`, which would take its place, is known to be another run's."""
        self.damaged.add(step)
        if len({self._owner_of(each) for each in (*self.damaged, earlier)} - {None}) > 1:
            raise RuntimeError(
                f"step {step} in {self._folder} is damaged, and step {earlier} is another run's. Restore step {step} "
                "from a copy, or remove it to resume the other run."
            )

    def claim(self, step: int, may_be_behind: bool) -> None:
        """Raises unless this run may save that step."""
        later = finished_in(self._folder, after=step) if may_be_behind else {}
        if newest := next((saved for saved in later if saved not in self.damaged), None):
            raise RuntimeError(
                f"{self._folder} already has step {newest}, which would be loaded in the place of step {step}. Resume "
                "with load_latest, remove the later steps, or use another folder."
            )
        path = self._folder / name_of(step)
        # A step with no manifest cannot name its run. A run that has passed over it must be able to go on.
        is_lost = step in self.damaged and home_at(path).has_lost_manifest()
        if was_saved(contents_of(path)) and not self._owns(step) and not is_lost:
            raise RuntimeError(
                f"{path} holds a checkpoint that this run did not save. Resume with load_latest, remove that step, or "
                "use another folder."
            )
        self._claimed.add(step)
        self._foreign.discard(step)

    def rotate(self, newest: int, keep: int) -> None:
        """Runs once `newest` is complete. It removes this run's oldest steps, and what killed saves have left."""
        flush(self._folder.parent)
        self.damaged.discard(newest)
        paths = {step: path for step, path in steps_in(self._folder).items() if step not in self._foreign}
        # A user made a link, and what it points to is theirs.
        steps = {step: contents_of(path) for step, path in paths.items() if not _is_link(path)}
        older = [step for step, files in steps.items() if step < newest and was_saved(files) and self._owns(step)]
        kept = [step for step in older if METADATA in steps[step] and step not in self.damaged][: keep - 1]
        for step, files in reversed(steps.items()):
            if step in older and step not in kept:
                home_at(paths[step]).remove(self.name)
            elif not was_saved(files) and (step in self._claimed or _has_leftovers(files)):
                home_at(paths[step]).sweep(self.name)
            elif step < newest and step not in older:
                self._foreign.add(step)
        self._owners = {step: known for step, known in self._owners.items() if step in kept}
        self._claimed.clear()

    def _owns(self, step: int) -> bool:
        return self._owner_of(step) == self.name

    def _owner_of(self, step: int) -> str | None:
        """A large job's manifests are slow to parse, so each is read once."""
        home = home_at(self._folder / name_of(step))
        stamp = home.stamp()
        if step not in self._owners or self._owners[step][0] != stamp:
            self._owners[step] = stamp, home.run()
        return self._owners[step][1]


def _is_link(path: Location) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def _has_leftovers(files: list[str]) -> bool:
    return bool(stagings_among(files) or manifests_among(files) or any(f.startswith((LOCK, RETIRED)) for f in files))


def _checkpoint_within(folder: Location) -> Location | None:
    """The folder itself, or one up to two levels down: ours, stock PyTorch's or a trainer's."""
    pending = [(folder, 0)]
    for path, depth in pending:
        with contextlib.suppress(*[PermissionError] * bool(depth)):  # Such as a volume's lost+found.
            names = contents_of(path)
            is_trainers = "trainer_state.json" in names and re.fullmatch("checkpoint-[0-9]+", path.name)
            has_parts = manifests_among(names) or any(name.endswith(DATA_SUFFIX) for name in names)
            if is_trainers or (has_parts and was_saved(names)):
                return path
            if names and depth < 2:
                room = _MOST_FOLDERS_SEARCHED - len(pending)
                pending += [(path / name, depth + 1) for name in subfolders_in(path)[::-1][:room]]
    return None
