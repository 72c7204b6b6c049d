"""One upload: its cases, and their results. Nothing in it is deleted before the whole is."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from covidapp.core.temporary import TemporaryDirectory
from covidapp.errors import ScanError
from covidapp.measure.lesions import Voxel
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.options import Options
from covidapp.readers import limits
from covidapp.readers.case import Case
from covidapp.readers.find import find_cases
from covidapp.ui.examples import Example
from covidapp.ui.state.corrections import Corrections
from covidapp.ui.state.files import FileTransfer, PublicFiles
from covidapp.ui.state.jobs import create_id

if TYPE_CHECKING:
    from covidapp.ui.state.summary import AnalysisSummary

MAX_CASES = 200


@dataclass(eq=False)
class UploadedCase:
    """One case of an upload.

    Attributes
    ----------
    name
        Its path as the user knows it.
    shared_id
        Set for an example. It replaces `id` in the cache, so that all users share the models' results for it.
    open_stored
        Set for a case of a results directory. It is called instead of analysing `case`.
    corrections
        By what determines the masks: the series, the modality and the segmenters.
    cursors, references
        The viewer's position and the reference mask, by series number.
    """

    case: Case
    name: str
    id: str = field(default_factory=create_id)
    shared_id: str = ""
    open_stored: Callable[[], tuple[Analysis, Analysis]] | None = None
    is_deleted: bool = False
    analyses: dict[tuple[int | None, Options], "CaseAnalysis"] = field(default_factory=dict)
    corrections: dict[tuple[object, ...], Corrections] = field(default_factory=dict)
    cursors: dict[int | None, Voxel] = field(default_factory=dict)
    references: dict[int | None, FileTransfer] = field(default_factory=dict)

    def get_analysis(self, series_number: int | None, options: Options) -> "CaseAnalysis":
        key = series_number, options
        return self.analyses.get(key) or self.analyses.setdefault(key, CaseAnalysis(self, series_number, options))


@dataclass(eq=False)
class CaseAnalysis:
    """One series of a case with one set of options. Once analysed, it has a `summary` or an `error_message`."""

    source: UploadedCase
    series_number: int | None
    options: Options
    id: str = field(default_factory=create_id)
    corrections: Corrections = field(default_factory=Corrections)
    summary: "AnalysisSummary | None" = None
    error_message: str = ""

    @property
    def cursor(self) -> Voxel:
        """The slice, row and column that the viewer is on."""
        if self.summary is None:
            return 0, 0, 0
        return self.source.cursors.get(self.summary.series_number, self.summary.initial_cursor)

    def move_cursor(self, voxel: Voxel) -> None:
        """Set `cursor`, clamped to the scan."""
        if self.summary:
            shape = self.summary.volume["shape"]
            index, row, column = (min(max(value, 0), size - 1) for value, size in zip(voxel, shape, strict=True))
            self.source.cursors[self.summary.series_number] = index, row, column

    @property
    def reference(self) -> FileTransfer | None:
        return self.source.references.get(self.summary.series_number) if self.summary else None

    def set_reference(self, reference: FileTransfer | None) -> None:
        """Replace or remove the reference mask, and delete the previous one's file."""
        if self.summary:
            if previous := self.source.references.pop(self.summary.series_number, None):
                previous.directory.delete()
            if reference:
                self.source.references[self.summary.series_number] = reference


class DiscoveredCases(NamedTuple):
    """`skipped_files` has the reason for each file that is no scan, by its name."""

    cases: list[UploadedCase]
    skipped_files: dict[str, str]


class Upload:
    """Uploaded files or an example. `path` is the file or directory, once it has arrived."""

    # Whether the cases are in a results directory. Then each is opened on demand, and none expires.
    is_stored = False

    def __init__(self, *, example: Example | None = None) -> None:
        self.id, self.example, self.public_files = create_id(), example, PublicFiles()
        self.path: Path | None = None
        self.cases: dict[tuple[object, ...], UploadedCase] = {}
        self._directory: TemporaryDirectory | None = None
        self._size_bytes = 0
        self._discovered: dict[bool, DiscoveredCases] = {}

    @property
    def stored_bytes(self) -> int:
        references = [file for case in list(self.cases.values()) for file in list(case.references.values())]
        return self._size_bytes + sum(file.total_bytes for file in references)

    @property
    def has_unsaved_edits(self) -> bool:
        return any(
            corrections.has_unsaved_edits
            for case in list(self.cases.values())
            for corrections in list(case.corrections.values())
        )

    def set_files(self, directory: TemporaryDirectory, paths: Sequence[Path], size_bytes: int = 0) -> None:
        """Take ownership of `directory`, which holds the files at the relative `paths`."""
        self._directory, self._size_bytes = directory, size_bytes
        self.path = directory.path / paths[0] if len(paths) == 1 else directory.path

    def find_analysis(self, analysis_id: str) -> CaseAnalysis | None:
        analyses = (analysis for case in list(self.cases.values()) for analysis in list(case.analyses.values()))
        return next((analysis for analysis in analyses if analysis.id == analysis_id and analysis.summary), None)

    def discover_cases(self, stack: bool) -> DiscoveredCases:
        """Return the cases, with `stack` as in `find_cases`. Raise `ScanError` if they exceed a limit."""
        if stack not in self._discovered:
            self._discovered[stack] = self._find_cases(stack)
        return self._discovered[stack]

    def delete_files(self) -> None:
        directories = [self._directory]
        for case in list(self.cases.values()):
            case.is_deleted = True
            directories += [case.case.temporary_directory, *(file.directory for file in case.references.values())]
        for directory in filter(None, directories):
            directory.delete()
        self.public_files.delete()

    def _find_cases(self, stack: bool) -> DiscoveredCases:
        if self.path is None:
            raise ScanError("The upload has not arrived.")
        discovered, archive_bytes = DiscoveredCases([], {}), {}
        for case in find_cases(self.path, stack=stack, passed_over=True):
            archive = case.temporary_directory
            if archive and archive.path not in archive_bytes:
                archive_bytes[archive.path] = sum(path.stat().st_size for path in archive.path.rglob("*"))
                if sum(archive_bytes.values()) > 2 * limits.MAX_ARCHIVE_BYTES:
                    raise ScanError("These archives are too large together. Upload fewer at a time.")
            name = _format_case_name(case, self._directory.path if self._directory else self.path.parent)
            if case.passed_over:
                discovered.skipped_files[name] = case.problem
                continue
            # An archive is extracted again for each call, and a case with the same files must keep its corrections.
            key = name, tuple(file.relative_to(archive.path) if archive else file for file in case.files)
            shared_id = ascii(key) if self.example and not archive else ""
            discovered.cases.append(self.cases.setdefault(key, UploadedCase(case, name, shared_id=shared_id)))
            if len(discovered.cases) > MAX_CASES:
                raise ScanError(
                    f"This is more than {MAX_CASES} cases. If they are the slices of one study, say so under "
                    "Options; for a cohort, use the command line."
                )
        return discovered


def _format_case_name(case: Case, root: Path) -> str:
    name = case.input.relative_to(root)
    if not name.name:
        name = Path(f"{case.files[0].relative_to(root)} and {len(case.files) - 1} more" if case.files else "Upload")
    # A name from an archive need not be UTF-8.
    return os.fsencode(name.as_posix()).decode(errors="replace")
