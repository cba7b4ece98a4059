"""A folder that is used again: the earlier run's files move to earlier/1, earlier/2 and so on."""

import contextlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from torchznn.core.errors import InputError
from torchznn.core.io.files import atomic

EARLIER = "earlier"
#: Names what the folder held when the run began ("found") and, once it has ended, what it added ("written").
RECORD = ".files.json"
LOCK = ".lock"


@contextlib.contextmanager
def claim(folder: Path, inputs: Iterable[Path] = ()) -> Iterator[None]:
    """Hold `folder` for one run or sweep. Files that no run wrote stay, and so does a copy of each of `inputs`."""
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    with _locked(folder):
        kept = _set_aside(folder, _earlier_names(folder), inputs)
        found = _names(folder) - kept
        _write_record(folder, found=sorted(found))
        try:
            yield
        finally:
            if (folder / RECORD).exists():
                found = set(_read_record(folder)["found"])
                _write_record(folder, found=sorted(found), written=sorted(_names(folder) - found))


def spare(folder: Path, name: str) -> None:
    """Before the run writes `name`: if the user had a file of that name in the folder, move it under earlier/."""
    if not (folder / name).exists() or not (folder / RECORD).exists():
        return
    found = _read_record(folder)["found"]
    if name in found:
        place = _new_place(folder)
        (folder / name).rename(place / name)
        _write_record(folder, found=[other for other in found if other != name])
        print(f"The {name} that this folder held is now in {place}", file=sys.stderr)


def named_files(config: DictConfig) -> set[Path]:
    """The files that the settings name, which the run may be about to read."""
    try:
        settings = OmegaConf.to_container(config, resolve=True)
    except InterpolationResolutionError:
        settings = OmegaConf.to_container(config)
    paths = map(os.path.expanduser, _texts(settings))
    return {Path(path).resolve() for path in paths if os.path.isfile(path)}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another run is still writing to {folder}. Wait for it, or give this one another folder."
        ) from None
    except NotImplementedError:
        # Some clusters' file systems have no locks.
        pass
    try:
        yield
    finally:
        lock.release()


def _names(folder: Path) -> set[str]:
    return set(os.listdir(folder)) - {EARLIER, RECORD, LOCK}


def _read_record(folder: Path) -> dict[str, list[str]]:
    return json.loads((folder / RECORD).read_text(encoding="utf-8"))


def _write_record(folder: Path, **names: list[str]) -> None:
    with atomic(folder / RECORD) as scratch:
        scratch.write_text(json.dumps(names), encoding="utf-8")


def _earlier_names(folder: Path) -> set[str]:
    """The entries of the folder that an earlier run wrote."""
    present = _names(folder)
    earlier: set[str] = set()
    if (folder / RECORD).exists():
        record = _read_record(folder)
        # A run that was killed could not list what it wrote.
        earlier = present & set(record["written"]) if "written" in record else present - set(record["found"])
    elif {".hydra", "config.yaml"} <= present or "multirun.yaml" in present:
        if Path.cwd().resolve().is_relative_to(folder):
            raise InputError(f"{folder} holds an earlier run among your own files. Give this run another folder.")
        earlier = present
    if "config.yaml" in present - earlier:
        raise InputError(f"The run would overwrite your {folder / 'config.yaml'}. Give it another folder.")
    return earlier


def _new_place(folder: Path) -> Path:
    places = (folder / EARLIER / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    return place


def _set_aside(folder: Path, names: set[str], inputs: Iterable[Path]) -> set[str]:
    """Move the named entries to a new folder under earlier/. Returns the names that remain for the sake of `inputs`."""
    if not names:
        return set()
    place = _new_place(folder)
    inside = [path.relative_to(folder) for path in inputs if path.is_relative_to(folder)]
    needed = {path for path in inside if path.parts[0] in names}
    for name in names:
        if Path(name) in needed:
            # Another process of this run may be reading it already.
            shutil.copy2(folder / name, place / name)
        else:
            (folder / name).rename(place / name)
    for path in needed:
        if not (folder / path).exists():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(place / path, folder / path)
    print(f"The earlier run in this folder is now in {place}", file=sys.stderr)
    return {path.parts[0] for path in needed}
