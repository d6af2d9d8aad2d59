import os
import shutil
from pathlib import Path

import tiny
from ignite_lm.store import atomic


def test_a_kill_between_the_two_renames_of_a_file_system_that_cannot_swap(monkeypatch):
    monkeypatch.setattr(atomic, "_exchange", lambda one, other: False)
    rename = Path.rename
    tiny.write_rows("home/folder/file", ["old"])

    def copy_after(path, target):
        moved = rename(path, target)
        if path.name == "folder":
            shutil.copytree("home", "killed")
        return moved

    monkeypatch.setattr(Path, "rename", copy_after)
    with atomic.new_folder(Path("home/folder")) as aside:
        tiny.write_rows(aside / "file", ["new"])
    atomic.sweep(Path("killed"))
    assert os.listdir("home") == os.listdir("killed") == ["folder"]
    assert tiny.lines("home/folder/file") + tiny.lines("killed/folder/file") == ["new", "old"]
