"""Deletes the folders of containers that ended long ago, and cached files past their limit.

A thread finds and deletes them, since either can take minutes. The loop, which alone knows what is
live, moves each to the trash in between.
"""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuyard.model import keys
from gpuyard.model.settings import Settings
from gpuyard.wire.loop import Loop
from gpuyard.worker.folder import WorkFolder

RECENT_S = 60  # a cached file this fresh may be in the middle of being copied


class Janitor:
    def __init__(
        self, loop: Loop, folder: WorkFolder, settings: Settings, known: Callable[[], set[str]]
    ) -> None:
        self._loop, self._folder, self._settings, self._known = loop, folder, settings, known
        self._busy = False
        if settings[keys.CLEANUP]:
            loop.later(min(60, settings[keys.CLEANUP_INTERVAL]), self._regularly)

    def _regularly(self) -> None:
        self._loop.later(self._settings[keys.CLEANUP_INTERVAL], self._regularly)
        self.sweep()

    def sweep(self, short_of_space: bool = False) -> None:
        """Short of space it empties the cache, but it never deletes a job's output early."""
        if not self._busy:
            self._busy = True
            threading.Thread(target=self._run, args=(short_of_space,), daemon=True).start()

    def _run(self, short_of_space: bool) -> None:
        keep_s = self._settings[keys.KEEP_FOLDERS] if self._settings[keys.CLEANUP] else 1e12
        try:
            self._trim_cache(keep_s, 0 if short_of_space else self._settings[keys.CACHE_SIZE] << 20)
            for apps in self._folder.app_folders():
                self._delete(apps, list(self._expired(apps, time.time() - keep_s)))
        except OSError:
            pass  # something went from under it, or the disk is full; the next sweep goes on
        finally:
            self._busy = False

    def _trim_cache(self, keep_s: float, room: int) -> None:
        found = [(path.stat(), path) for path in (self._folder.path / "cache").iterdir()]
        for facts, path in sorted(found, key=lambda entry: -entry[0].st_mtime):
            room, age_s = room - facts.st_size, time.time() - facts.st_mtime
            if age_s > keep_s or (room < 0 and age_s > RECENT_S):
                path.unlink()

    def _expired(self, apps: Path, before: float) -> Iterator[Path]:
        for path in (path for app in apps.glob("[0-9]*") for path in app.iterdir()):
            # Its logs' folder was touched when it ended. Shipped files can be fetched again.
            logs = self._folder.path / "apps" / path.parent.name / path.name
            changed = (logs if logs.exists() else path).lstat().st_mtime
            if changed < (max(before, time.time() - 3600) if path.name == "files" else before):
                yield path

    def _delete(self, apps: Path, expired: list[Path]) -> None:
        if expired:
            trash, moved = Path(tempfile.mkdtemp(prefix="trash-", dir=apps)), threading.Event()
            self._loop.soon(partial(self._move, expired, trash, moved))
            moved.wait()
        for trash in apps.glob("trash-*"):  # these two get through any depth, as Python does not
            if os.geteuid() != 0:
                subprocess.run(["chmod", "-Rf", "u+rwX", trash], stderr=subprocess.DEVNULL)
            subprocess.run(["rm", "-rf", "--one-file-system", trash], stderr=subprocess.DEVNULL)

    def _move(self, paths: list[Path], trash: Path, moved: threading.Event) -> None:
        known = self._known()
        busy_apps = {container.partition("-")[0] for container in known}
        for path in paths:
            app, name = path.parent.name, path.name
            if not (app in busy_apps if name == "files" else f"{app}-{name}" in known):
                with suppress(OSError):
                    path.rename(trash / f"{app}-{name}")
                    if app.isdigit() and app not in busy_apps:
                        os.rmdir(path.parent)
        moved.set()
