"""Extraction of zip and tar archives into a temporary directory."""

import bz2
import copy
import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.extraction_directory import ExtractionDirectory, split_member_name

_ZIP_ENCRYPTED_FLAG = 0x1
_EXTENDED_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE,
)  # fmt: skip
# tarfile keeps the headers in memory. They hold only names and attributes, so a larger size means damage.
MAX_EXTENDED_HEADER_BYTES, MAX_TOTAL_HEADER_BYTES = 2**20, 2**27
# LZMA expands its input up to 7,000 times, so one read of this size gives at most 30 MB.
LZMA_BUFFER_BYTES = 4096
BZIP2_BUFFER_BYTES = 2**20


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses, which it calls before it reads an extended header."""
        if self.type in _EXTENDED_HEADER_TYPES and not 0 <= self.size <= MAX_EXTENDED_HEADER_BYTES:
            raise tarfile.ReadError(f"an extended header has the size {self.size}")
        return super()._proc_member(archive)  # type: ignore[misc]


def extract_archive(path: Path) -> ExtractionDirectory:
    """Extract a zip or tar file. The files are deleted when the result's `temporary_directory` is collected.

    Raises
    ------
    ScanError
        If the archive is damaged, encrypted, larger than the limits, or uses an unsupported compression method.
    """
    directory = ExtractionDirectory()
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        (_extract_zip if is_zip else _extract_tar)(path, directory)
    except NotImplementedError:
        raise ScanError("The archive uses a compression method that cannot be read. Unpack it first.") from None
    except (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error, EOFError, ValueError) as error:
        raise ScanError("The archive is truncated or damaged. Make or copy it again.") from error
    return directory


def _extract_zip(path: Path, directory: ExtractionDirectory) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        limits.check_archive_size(len(members), sum(member.file_size for member in members))
        if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
            raise ScanError("The zip is encrypted. Unpack it with its password first.")
        # Of the members with one name, the last is the current version, and keeps its path by being extracted first.
        for member in sorted(members, key=lambda member: archive.getinfo(member.filename) is not member):
            if not member.filename.endswith(("/", "\\")) and (target := directory.create_file(member.filename)):
                _extract_zip_member(archive, member, target)


def _extract_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    """zipfile truncates the content at its declared size, but only for deflate does it bound what one read expands."""
    if member.compress_type != zipfile.ZIP_BZIP2:
        buffer_bytes = LZMA_BUFFER_BYTES if member.compress_type == zipfile.ZIP_LZMA else 0
        _write_member(archive.open(member), target, buffer_bytes)
        return
    # The raw stream goes through bz2, which bounds each read and verifies the stream's own checksums.
    raw_member = copy.copy(member)
    raw_member.compress_type, raw_member.file_size = zipfile.ZIP_STORED, member.compress_size
    del raw_member.CRC
    with archive.open(raw_member) as stream, bz2.open(stream) as content, target.open("wb") as file:
        while data := _read_bzip2(content):
            if file.tell() + len(data) > member.file_size:
                raise zipfile.BadZipFile(f"a member is larger than its declared size of {member.file_size} bytes")
            file.write(data)


def _read_bzip2(content: bz2.BZ2File) -> bytes:
    try:
        return content.read(BZIP2_BUFFER_BYTES)
    except OSError as error:
        # bz2 has no exception class of its own for a corrupt stream.
        raise zipfile.BadZipFile(str(error)) from error


def _extract_tar(path: Path, directory: ExtractionDirectory) -> None:
    """Extract regular files only, never links. A tar has no index, so the limits are checked member by member."""
    total_bytes = header_bytes = 0
    extracted_files: dict[str, Path] = {}
    with tarfile.open(path, tarinfo=_BoundedTarInfo) as archive:
        for member_count, member in enumerate(archive, 1):
            link_source = extracted_files.get(member.linkname) if member.islnk() else None
            total_bytes += link_source.stat().st_size if link_source else member.size
            header_bytes += member.offset_data - member.offset
            if member.size < 0 or header_bytes > MAX_TOTAL_HEADER_BYTES:
                raise tarfile.ReadError(f"a member has the size {member.size}, after {header_bytes} bytes of headers")
            limits.check_archive_size(member_count, total_bytes)
            if member.isdir() or not (target := directory.create_file(member.name)):
                continue
            # A link that cannot be resolved stays an empty file, so that it is reported as a rejected case.
            if link_source:
                shutil.copyfile(link_source, target)
            elif member.isfile() and (content := archive.extractfile(member)):
                _write_member(content, target)
                extracted_files[member.name] = target
        # tarfile treats a truncated header as the end of the archive, so check for the zero block that marks it.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError


def _write_member(content: IO[bytes], target: Path, buffer_bytes: int = 0) -> None:
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file, buffer_bytes)


def sanitize_path_parts(name: str) -> list[str]:
    """Split an untrusted path into components, without those that could escape the target directory."""
    return [part.replace(":", "_") for part in split_member_name(name)]
