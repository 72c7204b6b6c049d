"""A case: the files of one DICOM study, volume or raster image, discovered but not yet decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from covidapp.core.flags import Flag
from covidapp.core.scan import Scan
from covidapp.core.temporary import TemporaryDirectory
from covidapp.core.threads import ProgressCallback
from covidapp.errors import ScanError
from covidapp.readers.raster import read_raster
from covidapp.readers.sniff import FileFormat

if TYPE_CHECKING:
    from covidapp.readers.dicom.study import Series


@dataclass(frozen=True, eq=False)
class Case:
    """One scan that `find_cases` discovered.

    Attributes
    ----------
    input
        The path that identifies the case to the user.
    files
        Every file that `read` opens.
    problem
        If not empty, `read` raises `ScanError` with this message.
    passed_over
        True for a skipped file that is not a scan. `problem` gives the reason.
    """

    input: Path
    files: tuple[Path, ...] = ()
    format: FileFormat = FileFormat.UNKNOWN
    study: tuple["Series", ...] = ()
    flags: tuple[Flag, ...] = ()
    problem: str = ""
    passed_over: bool = False
    temporary_directory: TemporaryDirectory | None = None

    def read(self, series: int | None = None, progress: ProgressCallback | None = None) -> Scan:
        """Decode the case.

        Parameters
        ----------
        series
            The number of the DICOM series to read. The default is the one that shows the lungs best.
        progress
            Called with the fraction of the DICOM files that has been decoded.

        Raises
        ------
        ScanError
            If the case cannot be read.
        """
        if self.problem:
            raise ScanError(self.problem)
        with translate_file_errors():
            scan = self._decode_scan(series, progress)
        return replace(scan, flags=(*scan.flags, *self.flags), keep_alive=self.temporary_directory)

    def _decode_scan(self, series: int | None, progress: ProgressCallback | None) -> Scan:
        # SimpleITK and pydicom take half a second to import, and raster images need neither.
        if self.format is FileFormat.RASTER_IMAGE:
            return read_raster(self.files)
        if self.format is FileFormat.DICOM:
            from covidapp.readers.dicom.pixels import read_dicom

            return read_dicom(self.study, series, progress)
        from covidapp.readers.volume import read_volume

        return read_volume(self.files[0], self.format)


@contextmanager
def translate_file_errors() -> Iterator[None]:
    """Convert `OSError` to a `ScanError` whose message omits the file name, which may identify a patient."""
    try:
        yield
    except OSError as error:
        raise ScanError(f"The input cannot be read: {(error.strerror or 'it is damaged').lower()}.") from error
