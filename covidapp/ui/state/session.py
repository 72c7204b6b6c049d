"""The state of one page. Every image and number on the page is rendered from it."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from covidapp.errors import CovidappError, ScanError, translate_unexpected_errors
from covidapp.pipeline.options import Options
from covidapp.ui.state.analyses import AnalysisCache
from covidapp.ui.state.corrections import Corrections, Edits
from covidapp.ui.state.files import FileTransfer
from covidapp.ui.state.jobs import BackgroundJob, JobCancelled
from covidapp.ui.state.upload import CaseAnalysis, Upload, UploadedCase

DELETION_QUESTION = "Your corrections have not been saved or downloaded, and this deletes them."


class Notice(NamedTuple):
    text: str
    is_error: bool = False


class Confirmation(NamedTuple):
    """An `action` that runs if the user accepts `question`."""

    question: str
    action: Callable[[], None]


class CasePair(NamedTuple):
    """The ids of two cases to compare, as in their menus. `earlier_id` is set once the user has ordered them."""

    first_id: str = ""
    second_id: str = ""
    earlier_id: str = ""


@dataclass(frozen=True)
class AnalysisRequest:
    """What determines the results. `series_numbers` and `modalities` are by case id."""

    options: Options = Options()
    stack: bool = False
    open_case_id: str = ""
    series_numbers: Mapping[str, int] = field(default_factory=dict)
    modalities: Mapping[str, str | None] = field(default_factory=dict)

    def get_analysis(self, case: UploadedCase) -> CaseAnalysis:
        options = replace(self.options, modality=self.modalities.get(case.id))
        return case.get_analysis(self.series_numbers.get(case.id), options)


@dataclass(eq=False)
class Session:
    """Hold `lock` to read or modify it.

    Attributes
    ----------
    request, completed_request
        What the user has asked for, and what has results. They differ while there is a `job`.
    transfer
        The files that are being uploaded: the scans, or a reference mask.
    tab
        The id of the tab that the user has selected below the chain, if any.
    tab_to_restore
        The `tab` before a reload, until the new page is told of it. Gradio first selects the default tab.
    stage_settings
        The settings that differ from their defaults.
    archived_edits
        The corrections in the archive that the browser is downloading.
    settings_revision, cursor_revision, controls_revision
        Each is incremented to make the page adopt the server's stage settings, viewer position or control values.
    last_edit_number
        The sequence number of the page's last edit, which detects one that is sent twice.
    browser_id, username, connection_id
        The browser and the login that own the session, and the id of its page's connection while that is open.
    """

    cache: AnalysisCache
    lock: threading.RLock = field(default_factory=threading.RLock)
    upload: Upload | None = None
    transfer: FileTransfer | None = None
    request: AnalysisRequest = field(default_factory=AnalysisRequest)
    completed_request: AnalysisRequest | None = None
    job: BackgroundJob | None = None
    notices: list[Notice] = field(default_factory=list)
    confirmation: Confirmation | None = None
    tab: str = ""
    tab_to_restore: str = ""
    case_pair: CasePair = field(default_factory=CasePair)
    stage_settings: dict[str, float] = field(default_factory=dict)
    archived_edits: dict[Corrections, Edits] = field(default_factory=dict)
    settings_revision: int = 0
    cursor_revision: int = 0
    controls_revision: int = 0
    last_edit_number: int = 0
    browser_id: str = ""
    username: str | None = None
    connection_id: str | None = None
    is_logged_out: bool = False
    last_action_at: float = field(default_factory=lambda: time.time())
    closed_at: float | None = None
    _reference_target: CaseAnalysis | None = None

    @property
    def analyses(self) -> list[CaseAnalysis]:
        """The completed analysis of each case, in the order of discovery."""
        if not self.upload or not (request := self.completed_request):
            return []
        return [request.get_analysis(case) for case in self.upload.discover_cases(request.stack).cases]

    @property
    def open_analysis(self) -> CaseAnalysis | None:
        """None during a job, so that an earlier result is never shown beside a later choice."""
        if self.job or not self.upload or not (request := self.completed_request):
            return None
        cases = self.upload.discover_cases(request.stack).cases
        return next((request.get_analysis(case) for case in cases if case.id == request.open_case_id), None)

    @property
    def has_unsaved_edits(self) -> bool:
        return bool(self.upload and self.upload.has_unsaved_edits)

    def run_after_confirmation(self, question: str | None, action: Callable[[], None]) -> None:
        """Run `action` when the user accepts `question`, or now if that is None."""
        if question:
            self.confirmation = Confirmation(question, action)
        else:
            action()

    def dismiss_confirmation(self) -> None:
        if self.confirmation:
            self.confirmation = None
            self.controls_revision += 1

    def replace_upload(self, upload: Upload, transfer: FileTransfer | None = None, *notices: Notice) -> None:
        """Start on `upload`, whose files `transfer` brings. Unsaved corrections require a confirmation."""

        def start_upload() -> None:
            self.delete_upload(*notices)
            self.upload, self.transfer = upload, transfer
            if transfer:
                self._set_job(BackgroundJob("Uploading"))
            else:
                self.start_analysis(self.request)

        self.run_after_confirmation(DELETION_QUESTION if self.has_unsaved_edits else None, start_upload)

    def start_reference_transfer(self, transfer: FileTransfer) -> None:
        """Receive a reference mask for the open scan."""
        item = self.open_analysis
        if item is None or item.summary is None:
            raise ScanError("Open a scan before you choose its reference mask.")
        self.cancel_transfer()
        self.transfer, self._reference_target = transfer, item

    def complete_transfer(self) -> None:
        """Use the files of `transfer`, which have all arrived."""
        transfer, self.transfer = self.transfer, None
        if transfer and self._reference_target:
            self._reference_target.set_reference(transfer)
        elif transfer and self.upload:
            self.upload.set_files(transfer.directory, transfer.paths, transfer.total_bytes)
            self.start_analysis(self.request)

    def update_request(self, **changes: object) -> None:
        """Change fields of `request`, and compute what is missing."""
        self.notices = []
        self.start_analysis(replace(self.request, **changes))  # type: ignore[arg-type]

    def start_analysis(self, request: AnalysisRequest) -> None:
        """Set `request`, and replace any running job with one that computes its results."""
        self.request = request
        if self.upload and (self.upload.path or self.upload.example):
            self._set_job(job := BackgroundJob("Analysing"))
            threading.Thread(target=self._run_job, args=(job, self.upload, request), daemon=True).start()

    def cancel_job(self) -> None:
        if self.job and self.completed_request:
            self._set_job(None)
            self.request, self.notices = self.completed_request, [Notice("Cancelled. The results are as they were.")]
        elif self.job:
            self.delete_upload(Notice("Cancelled. The upload was deleted."))

    def cancel_transfer(self, *notices: Notice) -> None:
        """Delete the files that have arrived so far."""
        if self.transfer:
            self.transfer.directory.delete()
        self.transfer, self._reference_target, self.notices = None, None, list(notices)
        if self.upload and not (self.upload.path or self.upload.example):
            self.delete_upload(*notices)

    def delete_upload(self, *notices: Notice) -> None:
        """Delete the upload and its results, and show `notices`. The choice of methods is kept."""
        self._set_job(None)
        upload, self.upload = self.upload, None
        if upload:
            self.cache.delete_upload(upload)
        self.cancel_transfer(*notices)
        self.request, self.completed_request = AnalysisRequest(self.request.options, self.request.stack), None
        self.case_pair, self.confirmation, self.archived_edits = CasePair(), None, {}

    def _set_job(self, job: BackgroundJob | None) -> None:
        if self.job:
            self.job.done_event.set()
        self.job = job

    def _run_job(self, job: BackgroundJob, upload: Upload, request: AnalysisRequest) -> None:
        completed_request, notices = None, []
        try:
            with translate_unexpected_errors():
                completed_request = self._complete_request(job, upload, request)
        except JobCancelled:
            return
        except CovidappError as error:
            notices = [Notice(str(error), is_error=True)]
        with self.lock:
            if self.job is job:
                self.request, self.completed_request = completed_request or request, completed_request
                self.notices += notices
                self._set_job(None)

    def _complete_request(self, job: BackgroundJob, upload: Upload, request: AnalysisRequest) -> AnalysisRequest:
        if upload.example and upload.path is None:
            upload.path = upload.example.fetch(lambda fraction: job.report_progress(fraction, "Fetching the example"))
        job.report_progress(0, "Looking through the files")
        items = [request.get_analysis(case) for case in upload.discover_cases(request.stack).cases]
        if upload.is_stored:
            items = [item for item in items if item.source.id == request.open_case_id]
        for index, item in enumerate(items):
            description = f"Case {index + 1} of {len(items)}" if len(items) > 1 else "Analysing"

            def report_progress(fraction: float, index: int = index, description: str = description) -> None:
                job.report_progress((index + fraction) / len(items), description)

            report_progress(0)
            self.cache.ensure_analyzed(item, report_progress)
        requested_items = [item for item in items if item.source.id == request.open_case_id]
        open_item = (requested_items or [item for item in items if item.summary] or items)[0]
        if open_item.summary:
            self.cache.load(open_item, lambda fraction: job.report_progress(fraction, "Opening"))
        return replace(request, open_case_id=open_item.source.id)
