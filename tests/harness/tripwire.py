"""Stops a service at its writes, so that a test can do something at just that moment. See tripwire_site.py."""

import json
import os
import shutil
from pathlib import Path

import psutil

from tests.harness.processes import end


class Tripwire:
    def __init__(self, point, when):
        self.folder = point.box.workdir(point.owner)
        shutil.copy(Path(__file__).with_name("tripwire_site.py"), self.folder / "sitecustomize.py")
        env = point.service.env
        env["PYTHONPATH"] += f"{os.pathsep}{self.folder}"
        env.update(TRIPWIRE_FOLDER=str(self.folder), TRIPWIRE_WHEN=when)

    def paused(self):
        return [Pause(path) for path in self.folder.glob("*.paused")]

    def points(self):
        return {path.stem for path in self.folder.glob("*.point")}

    def resume_all(self):
        for pause in self.paused():
            pause.resume()


class Pause:
    def __init__(self, path):
        self._path = path
        found = json.loads(path.read_text())
        self.point, self.jobs = found["point"], found["jobs"]
        try:
            self._child = psutil.Process(found["pid"])
        except psutil.NoSuchProcess:
            self._child = None

    def kill(self, with_its_children=False):
        if self._child:
            end([*(self._child.children() if with_its_children else ()), self._child])

    def resume(self):
        self._path.unlink()

    def over(self):
        return not (self._child and self._child.is_running())
