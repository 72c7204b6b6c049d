import mmap
import os
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import covidapp
from covidapp.core.labels import PredictedLabel
from covidapp.models.weights import load_weights
from covidapp.pipeline.run import apply_corrections
from covidapp.pipeline.verdict import ClassificationResult
from covidapp.readers.case import Case
from covidapp.render.templating import render_template
from covidapp.ui.markup import render_heading, render_notices
from covidapp.ui.result_html import render_answer
from covidapp.ui.server import limits
from covidapp.ui.server.upload_cache import UploadCache
from covidapp.ui.state import cache, store
from covidapp.ui.state.analyses import AnalysisCache, ignore_progress
from covidapp.ui.state.corrections import Corrections, apply_edits
from covidapp.ui.state.files import FileTransfer, build_unique_paths
from covidapp.ui.state.session import Notice
from covidapp.ui.state.upload import Upload
from covidapp.ui.viewer import volume
from covidapp.ui.viewer.strokes import Stroke, apply_stroke


class CrashingCase(Case):
    def read(self, series=None, progress=None):
        os._exit(139)


@pytest.fixture(scope="module")
def decoders():
    return AnalysisCache(load_weights()).decoders


@pytest.fixture
def session_store(decoders):
    analyses = AnalysisCache(load_weights())
    analyses.decoders = decoders
    return store.SessionStore(analyses)


def connect_page(session_store, key, *previous_keys, was_closed=False, username=None):
    request = store.ConnectionRequest(
        key=key * 32,
        previous_keys=[previous * 32 for previous in previous_keys],
        was_closed=was_closed,
        had_upload=False,
        browser_id="0" * 32,
    )
    return session_store.connect_page(request, username, connection_id=key)


def start_upload(session, *files):
    transfer = FileTransfer("0", [file.name for file in files], [file.stat().st_size for file in files])
    session.replace_upload(Upload(), transfer)
    transfer.append_chunk(0, b"".join(file.read_bytes() for file in files))
    with session.lock:
        session.complete_transfer()
        return session.job


def upload_and_analyze(session, *files):
    assert start_upload(session, *files).done_event.wait(60)
    with session.lock:
        return session.upload


def test_upload_expires_after_grace_period_or_idle_timeout(session_store, scans):
    idle_session, closed_session = (connect_page(session_store, key) for key in "ab")
    idle_upload, closed_upload = (
        upload_and_analyze(session, scans / "xrays/plain.dcm") for session in (idle_session, closed_session)
    )
    now = closed_session.closed_at = time.time()
    session_store.delete_expired(now + store.GRACE_PERIOD_SECONDS - 1)
    assert closed_upload.path.exists()
    session_store.delete_expired(now + 60)
    assert idle_upload.path.exists()
    assert not closed_upload.path.exists()
    session_store.delete_expired(now + 3400)
    assert not idle_upload.path.exists()


def test_session_moves_to_reloaded_page_only(session_store):
    session = connect_page(session_store, "a")
    assert connect_page(session_store, "b", "a") is not session
    assert connect_page(session_store, "c", "a", was_closed=True, username="other") is not session
    assert connect_page(session_store, "d", "a", was_closed=True) is session
    assert session_store.get_session("a" * 32) is not session
    session_store.disconnect_page("d")
    assert connect_page(session_store, "e", "d") is session


def test_new_sessions_do_not_evict_results(session_store, scans, monkeypatch):
    monkeypatch.setattr(store, "MAX_SESSIONS", 2)
    upload_and_analyze(connect_page(session_store, "a"), scans / "xrays/plain.dcm")
    for key in "bcd":
        connect_page(session_store, key)
    assert session_store.get_session("a" * 32).open_analysis.summary


def test_quota_counts_received_bytes_only(session_store, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 1000)
    quota = limits.StorageQuota(tmp_path, session_store.count_stored_bytes)
    for key in "0123456789":
        transfer = FileTransfer(key, ["scan"], [900])
        connect_page(session_store, key).replace_upload(Upload(), transfer)
    assert quota.check_size(900) is None
    transfer.append_chunk(0, bytes(200))
    assert quota.check_size(900) == limits.QUOTA_EXCEEDED


def test_evicted_analysis_is_recomputed_with_corrections(request, scans, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MEMORY_BYTES", 1)
    session = connect_page(request.getfixturevalue("session_store"), "a")
    upload_and_analyze(session, scans / "examples/ct-covid-1.dcm", scans / "examples/cxr-covid.png")
    first, second = session.analyses
    original = session.cache.load(first).original
    first.corrections.set_slice(0, {"lesions": 0 * original.lesions[0]}, original.masks)
    session.cache.load(second)
    loaded = session.cache.load(first)
    assert loaded.original is not original
    assert original.involvement_pct > 0
    assert loaded.edited.involvement_pct == 0


def test_evicted_study_is_mapped_from_disk_and_not_recomputed(subsampled_covid_study, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MEMORY_BYTES", 1)
    arrays = cache.ArrayCache()
    for key in "abcd":
        arrays.get_or_compute((key,), lambda: (subsampled_covid_study, cache.MIN_MAPPED_BYTES), ignore_progress)
    mapped = arrays.get_or_compute(("a",), lambda: pytest.fail("recomputed"), ignore_progress)
    owner = mapped.canonical_masks["lesions"]
    while not isinstance(owner, memoryview):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap)
    assert volume.encode_labels(mapped, 1) == volume.encode_labels(subsampled_covid_study, 1)
    edited = apply_corrections(mapped, {"lesions": 0 * mapped.canonical_masks["lesions"]}, [0], load_weights())
    assert edited.lung_ml == subsampled_covid_study.lung_ml


def test_decoder_crash_rejects_one_case(session_store, scans, monkeypatch):
    def find_cases(path, **options):
        return [CrashingCase(path), *covidapp.find_cases(path)]

    monkeypatch.setattr("covidapp.ui.state.upload.find_cases", find_cases)
    session = connect_page(session_store, "a")
    upload_and_analyze(session, scans / "xrays/plain.dcm")
    crashed, other = session.analyses
    assert "decoder crashed" in crashed.error_message
    assert other.summary


def test_closing_page_cancels_its_analysis(session_store, scans, monkeypatch):
    started_event, stopped_event = threading.Event(), threading.Event()

    def analyze_forever(scan, options, weights, progress):
        started_event.set()
        try:
            while not stopped_event.wait(0.01):
                progress(0)
        finally:
            stopped_event.set()

    monkeypatch.setattr("covidapp.ui.state.analyses.analyze_scan", analyze_forever)
    session = connect_page(session_store, "a")
    start_upload(session, scans / "xrays/plain.dcm")
    assert started_event.wait(60)
    session.closed_at = time.time()
    session_store.delete_expired(session.closed_at + 60)
    assert stopped_event.wait(60)


def test_api_files_are_kept_during_concurrent_calls(tmp_path):
    upload_cache, shared_file = UploadCache(tmp_path), tmp_path / "checksum/shared.dcm"
    shared_file.parent.mkdir()
    shared_file.touch()
    with upload_cache.track_call("a", [shared_file]) as directory:
        (directory / "results.zip").touch()
    upload_cache.disconnect_client("a")
    with upload_cache.track_call("b", []):
        upload_cache.delete_expired(time.time() + 100)
        assert shared_file.exists()
    upload_cache.delete_expired(time.time() + 100)
    assert list(tmp_path.iterdir()) == []


@given(st.lists(st.binary(max_size=5), min_size=1, max_size=5), st.integers(1, 7))
def test_transfer_splits_any_chunks_into_original_files(contents, chunk_bytes):
    transfer = FileTransfer("0", [f"directory/{index}" for index in range(len(contents))], list(map(len, contents)))
    joined = b"".join(contents)
    for offset in range(0, len(joined) or 1, chunk_bytes):
        assert not transfer.is_complete
        transfer.append_chunk(offset, joined[offset : offset + chunk_bytes])
    assert transfer.is_complete
    assert [(transfer.directory.path / path).read_bytes() for path in transfer.paths] == contents


@given(st.lists(st.one_of(st.tuples(st.integers(0, 2), st.integers(0, 2)), st.sampled_from(["undo", "redo"]))))
def test_undo_and_redo_restore_previous_states(steps):
    original, corrections = {"lesions": np.zeros((3, 2, 2), np.uint8)}, Corrections()
    states, state_index = [[0, 0, 0]], 0
    for step in steps:
        if step == "undo":
            state_index -= corrections.undo() is not None
        elif step == "redo":
            state_index += corrections.redo() is not None
        elif corrections.set_slice(step[0], {"lesions": np.full((2, 2), step[1])}, original):
            states[state_index + 1 :] = [
                [step[1] if index == step[0] else label for index, label in enumerate(states[state_index])]
            ]
            state_index += 1
        assert (original | apply_edits(corrections.edits, original))["lesions"][:, 0, 0].tolist() == states[state_index]
        assert sorted(corrections.edits) == np.flatnonzero(states[state_index]).tolist()


@given(st.lists(st.text(alphabet="aA./\\:\0", max_size=6), min_size=1))
def test_upload_paths_are_unique_and_relative(names):
    paths = build_unique_paths(names)
    assert len({str(path).lower() for path in paths}) == len(names)
    assert not any(path.is_absolute() or ".." in path.parts for path in paths)


def test_stroke_uses_canonical_coordinates_on_rotated_scan(covid_slice, tmp_path):
    Image.fromarray(np.rot90(covid_slice.scan.get_windowed_slice(0)[:, 20:])).save(tmp_path / "rotated.png")
    analysis = covidapp.analyze(tmp_path / "rotated.png")
    maps = apply_stroke(analysis, Stroke(slice=0, map="lungs", label=2, width=1, points=[(30.5, 10.5)]))
    edited = apply_corrections(analysis, {name: mask[None] for name, mask in maps.items()}, [0], load_weights())
    before, after = (
        np.frombuffer(volume.encode_labels(version, 0), np.uint8).reshape(512, 492) for version in (analysis, edited)
    )
    assert np.argwhere(before != after).tolist() == [[10, 30]]


def test_lung_correction_recomputes_lobes_and_flags(covid_study):
    masks = {name: covid_study.masks[name] * (covid_study.lungs == 1) for name in ("lungs", "lesions")}
    edited = apply_corrections(covid_study, masks, [30], load_weights())
    assert "one_lung" in {flag.code for flag in edited.flags}
    assert edited.severity_25 is None
    assert edited.lung_ml == pytest.approx(covid_study.measurements.right.lung_ml)


@pytest.mark.parametrize(
    ("verdict", "is_explained"), [(PredictedLabel.ABNORMAL, True), (PredictedLabel.PNEUMONIA, False)]
)
def test_answer_explains_probable_class_that_is_not_named(covid_slice, verdict, is_explained):
    classification = ClassificationResult(verdict, {"normal": 0.02, "pneumonia": 0.9, "covid": 0.08})
    html = render_answer(replace(covid_slice, classification=classification))
    assert ("Other pneumonia is the most probable, but not probable enough" in html) == is_explained


def test_file_name_is_html_escaped():
    name = '"><img src=x>'
    example = SimpleNamespace(title=name, diagnosis=name, credit=name)
    cards = [
        render_template("ui/templates/answer_card.html", name=name, example=item, verdict="normal", answer_html="")
        for item in (None, example)
    ]
    assert "<img" not in "".join(cards) + render_notices([Notice(name)]) + render_heading(name, name)
