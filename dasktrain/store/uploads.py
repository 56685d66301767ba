"""Uploads from nodes, which reach a trial's folder atomically with the event that names them.

An upload's files collect in `.incoming/<name>`. Once the event is synced they are moved into place,
and a master that finds the move half done completes it.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from dasktrain import disk
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.disk import walk
from dasktrain.protocol import folder_layout
from dasktrain.protocol.file_messages import Chunk, FileRef
from dasktrain.protocol.trial_files import FAILED_ATTEMPT, LOG, OWN_FOLDER, inside, is_part_of
from dasktrain.store.layout import RunFolder
from dasktrain.store.models import join, members_from_subtrials


class Upload:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name = name
        self._root = inside(folder.incoming, name)
        self._files = self._root / "files"
        self._manifest = self._root / "listing.json"
        self._displaced = self._root / "displaced"
        """The files that `place_early` has replaced, by their paths within the run folder."""
        self._run_root = folder.root

    def add(self, chunks: Iterable[Chunk]) -> None:
        disk.make_folder(self._root.parent, durable=True)
        self._root.mkdir(0o700, exist_ok=True)  # the files get their modes only at the end
        for chunk in chunks:
            path = inside(self._files, chunk.name)
            if chunk.name.partition("/")[0] == LOG:
                raise ValueError(f"{LOG} is written by the master")
            if zlib.crc32(chunk.data) != chunk.crc32:
                raise ValueError(f"a chunk of {chunk.name} was damaged on its way")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if file.tell() != chunk.offset:
                    raise ValueError(f"a chunk of {chunk.name} is missing at byte {file.tell()}")
                file.write(chunk.data)

    def set_times_and_modes(self, manifest: Mapping[str, FileRef]) -> None:
        for name, _ in walk(self._files):
            if file := manifest.get(name):
                path = self._files / name
                disk.set_time_and_mode(path, file.mtime_ns, executable=file.executable)
                disk.restrict(path, file.audience)

    def copy_from(self, other: Path) -> dict[str, int]:
        disk.make_folder(self._root.parent, durable=True)
        for name, _ in walk(other):
            (self._files / name).parent.mkdir(parents=True, exist_ok=True)
            disk.copy_file(other / name, self._files / name)
        return {name: status.st_size for name, status in walk(self._files)}

    def seal(self, sizes: Mapping[str, int], target: Path) -> None:
        """Check the sizes of the files, and sync the upload to disk.

        `sizes` lists every file that `target` is to hold, including unchanged files that were not
        sent again.
        """
        found = {n: status.st_size for place in (target, self._files) for n, status in walk(place)}
        for name, size in sizes.items():
            if found.get(name) != size:
                inside(target, name)  # a name that could escape gets an error that says so
                raise ValueError(f"{name} did not arrive complete")
        self._root.mkdir(parents=True, exist_ok=True)
        self._manifest.write_text(json.dumps(list(sizes)))
        disk.sync_tree(self._root)
        disk.sync(self._root.parent)

    def place_early(self, weights: str, target: Path) -> None:
        """Move the weights into `target` first, so that they exist before an event names them.

        The checkpoint may hold an earlier model of the same name. That model is moved aside, and
        `discard` puts it back.
        """
        names = [name for name, _ in walk(self._files) if is_part_of(name, weights)]
        if in_the_way := [name for name in names if (target / name).is_file()]:
            _move(in_the_way, target, self._displaced / target.relative_to(self._run_root))
            disk.sync_tree(self._displaced)
            disk.sync(self._root)
        _move(names, self._files, target)

    def apply(self, target: Path, beside: bool = False) -> None:
        """Make `target` hold exactly the files listed by `seal`, and its log.

        With `beside`, leave the files of `target` alone, and put the upload in its folder for a
        failed attempt. The call can be repeated after a crash.
        """
        if beside and self._files.exists():
            disk.remove(target / FAILED_ATTEMPT)
            self._files.rename(target / FAILED_ATTEMPT)
            disk.sync(target, target.parent)
        elif not beside and self._manifest.exists():
            listed = set(json.loads(self._manifest.read_text()))
            failed = target / FAILED_ATTEMPT
            if os.path.lexists(failed) and not any(is_part_of(n, FAILED_ATTEMPT) for n in listed):
                disk.remove(failed)
            for name, _ in list(walk(target, but=listed | {LOG})):
                (target / name).unlink(missing_ok=True)  # `clean` may be at work too
            folder_layout.flatten(target)
            _move([name for name, _ in walk(self._files) if name in listed], self._files, target)
            folder_layout.restore(target, for_a_trial=False)
            self._manifest.unlink()
        disk.remove(self._root)

    def discard(self) -> None:
        """Delete an upload that no event names, and put back what `place_early` moved aside."""
        _move([name for name, _ in walk(self._displaced)], self._displaced, self._run_root)
        disk.remove(self._root)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    """Move each named file that is still in `source`, and sync the folders that receive files."""
    receiving = set()
    for name in names:
        if (file := inside(source, name)).exists():
            place = target / name
            if place.is_dir():  # what was a folder has become a file
                disk.remove(place)
            place.parent.mkdir(parents=True, exist_ok=True)
            file.replace(place)
            receiving.add(place.parent)
    above = {each for folder in receiving for each in (folder, *folder.parents)}
    disk.sync(*(folder for folder in above if folder.is_relative_to(target.parent)))


def drop_weights(folder: Path, trial: TrialState) -> None:
    """Remove a trial's weights and checkpoints. Other files that the user's code wrote stay."""
    disk.remove(folder / OWN_FOLDER)
    for subtrial in trial.parts:
        drop_weights(folder / str(subtrial.subtrial_name), subtrial)
    for name, _ in [] if trial.parts else list(walk(folder)):
        if name != LOG and trial.work.is_checkpoint_file(name):
            disk.remove(folder / name)
            with contextlib.suppress(OSError):  # stop at the first folder that is not empty
                for above in Path(name).parents[:-1]:
                    (folder / above).rmdir()


def recover(folder: RunFolder, run: RunState) -> None:
    """Finish the moves and removals that recorded events call for, and discard other uploads."""
    pending = {path.name for path in folder.incoming.glob("*")}
    for step in run.steps.values():
        for trial in step.trials.values():
            for each in trial.trainings:
                if each.delivery in pending:
                    target = folder.trial(step.name, each)
                    Upload(folder, each.delivery).apply(target, each.upload_is_beside)
            has_sent_files = any(each.delivery for each in trial.trainings)
            if has_sent_files and trial.has_ended and not trial.holds_files:
                drop_weights(folder.trial(step.name, trial), trial)
            elif trial.parts and (model := folder.weights(step.name, trial)) and not model.exists():
                join(members_from_subtrials(folder, step.name, trial), model)
    for unrecorded in folder.incoming.glob("*/"):
        Upload(folder, unrecorded.name).discard()
    disk.remove(folder.incoming)
