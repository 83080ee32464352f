"""Ways to lay out a checkpoint's files as users have them."""

import os
import shutil


def folder_with_copy(folder, file, name):
    """Copy `file` into `folder` as `name`, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, folder / name)
    return folder


def as_hub_snapshot(source, tmp_path):
    """Mirror a folder as the Hub's cache does: real folders, whose files are symbolic links."""
    snapshot = tmp_path / "snapshot"
    shutil.copytree(source, snapshot, copy_function=os.symlink)
    return snapshot
