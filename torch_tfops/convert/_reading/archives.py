"""Unpacks zip, tar and gzip files. Only regular files are written, and only inside one folder."""

import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

MOST_BYTES = 8 * 2**30
MOST_ENTRIES = 10_000
_CHUNK = 2**20
_DAMAGE = zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError


def is_archive(head: bytes) -> bool:
    """`head` holds the file's first 512 bytes."""
    return head.startswith((b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or head[257:262] == b"ustar"


def names_in_zip(path: Path) -> list[str]:
    """Raises if the archive is past the limits, or names a place outside itself."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"convert: {str(path)!r} is damaged: {error}") from None
    _check_size(path, len(entries), sum(entry.file_size for entry in entries))
    return [str(_relative(path, entry.filename)) for entry in entries]


def unpack(path: Path, folder: Path) -> None:
    try:
        # A plain tar file that ends with a .keras file would pass for a zip, so tar comes first.
        if tarfile.is_tarfile(path):
            _unpack_tar(path, folder)
        elif zipfile.is_zipfile(path):
            _unpack_zip(path, folder)
        else:
            _unpack_gzip(path, folder)
    except (*_DAMAGE, EOFError, RuntimeError) as error:  # the last is for a password
        raise ValueError(f"convert: {str(path)!r} is damaged, or encrypted: {error}") from None


def _unpack_zip(path: Path, folder: Path) -> None:
    names = names_in_zip(path)
    with zipfile.ZipFile(path) as archive:
        for name, entry in zip(names, archive.infolist(), strict=True):
            if not entry.filename.endswith(("/", "\\")):
                _write(archive.open(entry), folder / name)


def _unpack_tar(path: Path, folder: Path) -> None:
    size = 0
    with tarfile.open(path) as archive:
        for count, entry in enumerate(archive, 1):
            size += entry.size
            _check_size(path, count, size)
            name = _relative(path, entry.name)
            if entry.isfile() and (content := archive.extractfile(entry)):
                _write(content, folder / name)


def _unpack_gzip(path: Path, folder: Path) -> None:
    with gzip.open(path) as content, (folder / path.stem).open("wb") as file:
        while chunk := content.read(_CHUNK):
            _check_size(path, 1, file.tell() + len(chunk))
            file.write(chunk)


def _write(content: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file, _CHUNK)


def _relative(archive: Path, name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))  # as some Windows tools write them
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"convert: {str(archive)!r} names {name!r}, which lies outside it")
    return path


def _check_size(path: Path, entries: int, size: int) -> None:
    if entries > MOST_ENTRIES or size > MOST_BYTES:
        raise ValueError(
            f"convert: {str(path)!r} holds more than {MOST_BYTES / 2**30:g} GiB or "
            f"{MOST_ENTRIES:,} files. If you trust it, unpack it yourself."
        )
