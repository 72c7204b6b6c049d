"""Which two cases of an upload are compared, and in which order."""

from covidapp.errors import ScanError
from covidapp.pipeline.follow_up import FollowUp, compare_analyses
from covidapp.ui.state.session import Session
from covidapp.ui.state.upload import CaseAnalysis


def select_pair(session: Session) -> tuple[CaseAnalysis, CaseAnalysis] | None:
    """Return the cases that the user has chosen, or else the open one and its best partner; None without two."""
    items = {item.source.id: item for item in session.analyses if item.summary}
    first_id, second_id, _ = session.case_pair
    if first_id in items and second_id in items:
        return items[first_id], items[second_id]
    if len(items) < 2:
        return None
    first = items.pop(session.request.open_case_id, None) or items.pop(next(iter(items)))
    return first, max(items.values(), key=lambda item: (_is_same_patient(first, item), _are_comparable(first, item)))


def compare_pair(session: Session, pair: tuple[CaseAnalysis, CaseAnalysis]) -> tuple[FollowUp, bool, bool]:
    """Return the change, whether its order is known, and whether that order is the reverse of `pair`.

    Raises
    ------
    ScanError
        If the cases are the same, or cannot be compared.
    """
    if pair[0] is pair[1]:
        raise ScanError("Choose two different scans.")
    first, second = (session.cache.load(item).edited for item in pair)
    earlier_id = session.case_pair.earlier_id
    follow_up = compare_analyses(*((second, first) if earlier_id == pair[1].source.id else (first, second)))
    return follow_up, follow_up.dated or bool(earlier_id), follow_up.earlier is not first


def find_follow_up(session: Session) -> FollowUp | None:
    """Return the change for the download: that of an ordered pair which the user chose, or which is of one patient."""
    pair = select_pair(session)
    if pair is None or pair[0] is pair[1] or not _are_comparable(*pair):
        return None
    if not session.case_pair.first_id and not _is_same_patient(*pair):
        return None
    follow_up, is_ordered, _ = compare_pair(session, pair)
    return follow_up if is_ordered else None


def _is_same_patient(*pair: CaseAnalysis) -> bool:
    first, second = (item.summary.identity for item in pair if item.summary)
    has_common_id = any(a and a == b for a, b in zip(first.patient[:2], second.patient[:2], strict=True))
    return has_common_id and not first.is_different_patient(second)


def _are_comparable(*pair: CaseAnalysis) -> bool:
    records = [item.summary.record for item in pair if item.summary]
    return len({(record["modality"], record["slices"] > 1) for record in records}) == 1
