"""Fetches the public data sets that DGL-KE knows by name."""

from __future__ import annotations

import http.client
import os
import shutil
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from ms_optim.kge.data.layouts import plain_or_packed
from ms_optim.kge.data.lines import Note
from ms_optim.settings.checks import nearest
from ms_optim.support.files import durable
from ms_optim.support.transaction import digest_of_file, draft, exclusive

Counts = tuple[int, int]  # Of entities and relations.

_PUBLIC: dict[str, Counts] = {  # As in DGL-KE's table of its data sets.
    "FB15k": (14_951, 1_345),
    "FB15k-237": (14_541, 237),
    "wn18": (40_943, 18),
    "wn18rr": (40_943, 11),
    "Freebase": (86_054_151, 14_824),
}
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


def is_needed(data_path: Path, dataset: str) -> bool:
    """Fails if the data set is neither there nor public."""
    folder = data_path / dataset
    if plain_or_packed(folder / "train.txt").exists():
        return False
    if folder.is_dir() and any(folder.iterdir()):
        is_openke = plain_or_packed(folder / "train2id.txt").exists()
        advice = "; for train2id.txt, use --format openke" if is_openke else ""
        raise FileNotFoundError(f"{folder} has no train.txt{advice}")
    if dataset not in _PUBLIC:
        present = {path.parent.name for path in data_path.glob("*/train.txt*")}
        names = {name.lower(): name for name in (*_PUBLIC, *present)}
        hint = f"did you mean {names[dataset.lower()]!r}?" if dataset.lower() in names else None
        raise FileNotFoundError(
            f"no data set {dataset!r}: put train.txt, valid.txt and test.txt in "
            f"{folder.absolute()}, or name another; {hint or nearest(dataset, names.values())}"
        )
    return True


def download(
    name: str, folder: Path, note: Note, read: Callable[[Path], Counts], sha256: str | None
) -> None:
    """Create `folder` with the whole data set in it, once `read` has taken it, or not at all."""
    url = f"{os.environ.get('MS_OPTIM_KGE_URL', _ADDRESS).rstrip('/')}/{name}.zip"
    note(f"{folder} is missing; downloading {url}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(folder.parent, note), draft(folder.parent) as scratch:
            if (folder / "train.txt").exists():  # Another run got there first.
                return
            archive, unpacked = scratch / "archive.zip", scratch / name
            _fetch(url, archive)
            digest = digest_of_file(archive)
            if sha256 not in (None, digest):
                raise ValueError(f"its SHA-256 is {digest}, and --sha256 is {sha256}")
            _unpack(archive, unpacked)
            if (counts := read(unpacked)) != _PUBLIC[name]:
                text = "{} entities and {} relations".format
                note(f"{url} has {text(*counts)}, and the published {name} {text(*_PUBLIC[name])}")
            note(f"the archive's SHA-256 is {digest}")
            archive.unlink()  # After the rename, no later download would clear it.
            unpacked.rename(folder)
    except (
        OSError,
        ValueError,
        EOFError,
        RuntimeError,  # From zipfile, for a password or an unknown compression.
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
    """Unpack the known files by their base names, so that no member lands outside `folder`."""
    folder.mkdir()
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.namelist():
            name = PurePosixPath(member).name
            if name in _FILES:
                if (folder / name).exists():
                    raise OSError(f"the archive holds more than one {name}")
                with zipped.open(member) as source, durable(folder / name) as file:
                    shutil.copyfileobj(source, file)
    if not (folder / "train.txt").exists():
        raise OSError("the archive holds no train.txt")
