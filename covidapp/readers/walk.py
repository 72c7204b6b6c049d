"""Recursive listing of an input directory."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted, ns

from covidapp.core.case_directory import is_case_directory
from covidapp.readers import limits

# Name prefixes of OS and tool metadata. Other names may begin with a dot too, such as ".625 mm".
_SYSTEM_NAMES = (
    "._", ".ds_store", "__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir", ".trash", ".spotlight-",
    ".fseventsd", ".appledouble", ".thumbnails", ".git", ".svn", ".hg", ".dvc", ".venv", ".cache", ".ipynb_checkpoints",
)  # fmt: skip


@dataclass
class DirectoryListing:
    """`files` are in natural sort order. `unreadable` and `skipped` map each path to the reason."""

    files: list[Path] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)
    skipped: dict[Path, str] = field(default_factory=dict)


def walk_directory(root: Path, excluded_directory: Path | None) -> DirectoryListing:
    """List the files under `root`, except those in `excluded_directory`, which must be a resolved path.

    Symlinks are followed, because cohorts are often assembled from links to study directories.
    """
    listing = DirectoryListing()

    def record_error(error: OSError) -> None:
        listing.unreadable[Path(error.filename)] = f"The directory cannot be read: {error.strerror}."

    real_root = Path(os.path.realpath(root))
    # For each directory that is still to be listed: the real paths of it and of its ancestors.
    real_ancestors = {root: {real_root, *real_root.parents, *(Path(os.path.realpath(path)) for path in root.parents)}}
    for name, subdirectories, files in os.walk(root, onerror=record_error, followlinks=True):
        directory, retained_names = Path(name), []
        ancestors, depth = real_ancestors.pop(directory), len(directory.parts) - len(root.parts)
        for path in (directory / child for child in subdirectories):
            real_path = Path(os.path.realpath(path))
            if real_path in ancestors:
                listing.skipped[path] = "A link to one of its parent directories."
            elif _is_system_path(path):
                listing.skipped[path] = "A system or tool directory."
            elif is_case_directory(path):
                # Otherwise a second run would read the saved masks as scans.
                listing.skipped[path] = "The results of an earlier analysis."
            elif depth >= limits.MAX_DIRECTORY_DEPTH:
                listing.unreadable[path] = (
                    f"The directory is nested deeper than the limit of {limits.MAX_DIRECTORY_DEPTH} levels."
                )
            elif real_path != excluded_directory:
                retained_names.append(path.name)
                real_ancestors[path] = ancestors | {real_path}
        subdirectories[:] = retained_names
        for path in (directory / child for child in files):
            if _is_system_path(path):
                listing.skipped[path] = "A system or tool file."
            else:
                listing.files.append(path)
    listing.files = natsorted(listing.files, key=str, alg=ns.IGNORECASE)
    return listing


def _is_system_path(path: Path) -> bool:
    return path.name.lower().startswith(_SYSTEM_NAMES)
