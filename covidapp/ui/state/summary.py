"""What the page shows of an analysis, apart from its pixels. It is small, and stays when the analysis is evicted."""

from dataclasses import dataclass, field
from typing import Any

from covidapp.export.record import Record, build_record
from covidapp.measure.lesions import Voxel
from covidapp.pipeline.analysis import Analysis
from covidapp.readers.identity import Identity, read_scan_identity
from covidapp.render import views
from covidapp.render.overlays import encode_data_uri
from covidapp.ui import result_html
from covidapp.ui.state.corrections import Edits
from covidapp.ui.state.jobs import create_id
from covidapp.ui.viewer import toolbar, volume

THUMBNAIL_SIDE = 64


@dataclass(frozen=True, eq=False)
class AnalysisSummary:
    """`edits` are the corrections that it includes, and `volume` describes the scan to the viewer.

    `identity` pairs the scans of one patient, and is never shown.
    """

    edits: Edits
    record: Record
    series_number: int | None
    identity: Identity
    initial_cursor: Voxel
    thumbnail_uri: str
    answer_html: str
    measurements_html: str
    toolbar_html: str
    volume: dict[str, Any]
    id: str = field(default_factory=create_id)

    @classmethod
    def from_analysis(cls, analysis: Analysis, edits: Edits, case_id: str) -> "AnalysisSummary":
        _, row_count, column_count = analysis.canonical_scan.pixels.shape
        index, lesions = analysis.most_affected_slice, analysis.measurements.largest_lesions
        _, row, column = lesions[0].voxel if lesions else (index, row_count // 2, column_count // 3)
        return cls(
            edits,
            build_record(analysis, case_id),
            analysis.scan.series_number,
            read_scan_identity(analysis.scan),
            (index, row, column),
            encode_data_uri(views.draw_axial_view(analysis, index, side=THUMBNAIL_SIDE)),
            result_html.render_answer(analysis),
            result_html.render_measurements(analysis),
            toolbar.render_toolbar(analysis),
            volume.describe_volume(analysis, edits),
        )
