"""Fetches the public data sets that DGL-KE knows by name."""

from __future__ import annotations

import http.client
import os
import shutil
import urllib.request
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from ms_optim.kge.lines import Note
from ms_optim.kge.transaction import draft, durable, exclusive

PUBLIC = ("FB15k", "FB15k-237", "wn18", "wn18rr", "Freebase")
_ADDRESS = "https://data.dgl.ai/dataset"
_SILENCE_SECONDS = 30
_FILES = (
    "train.txt",
    "valid.txt",
    "test.txt",
    "entities.dict",
    "relations.dict",
    "entity2id.txt",
    "relation2id.txt",
)


def download(name: str, folder: Path, note: Note) -> None:
    """Create `folder` with the whole data set in it, or not at all."""
    url = f"{os.environ.get('MS_OPTIM_KGE_URL', _ADDRESS).rstrip('/')}/{name}.zip"
    note(f"{folder} is missing; downloading {url}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(folder.parent, note), draft(folder.parent) as scratch:
            if (folder / "train.txt").exists():  # Another run got there first.
                return
            archive, unpacked = scratch / "archive.zip", scratch / name
            _fetch(url, archive)
            _unpack(archive, unpacked)
            archive.unlink()  # After the rename, no later download would clear it.
            unpacked.rename(folder)
    except (
        OSError,
        ValueError,
        EOFError,
        http.client.HTTPException,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise OSError(
            f"could not download {url} ({error}). Put train.txt, valid.txt and test.txt in "
            f"{folder.absolute()}, or set MS_OPTIM_KGE_URL to a mirror"
        ) from error


def _fetch(url: str, archive: Path) -> None:
    with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
        size = int(response.headers.get("Content-Length") or 0)
        watched = tqdm.wrapattr(response, "read", total=size or None, disable=None, leave=False)
        with watched as source, archive.open("wb") as file:
            shutil.copyfileobj(source, file)
    if archive.stat().st_size < size:
        raise OSError(f"the connection closed after {archive.stat().st_size} of {size} bytes")


def _unpack(archive: Path, folder: Path) -> None:
    """Only the known files, by their base names, so that no member lands outside `folder`."""
    folder.mkdir()
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.namelist():
            name = PurePosixPath(member).name
            if name in _FILES:
                with zipped.open(member) as source, durable(folder / name) as file:
                    shutil.copyfileobj(source, file)
    if not (folder / "train.txt").exists():
        raise OSError("the archive holds no train.txt")
