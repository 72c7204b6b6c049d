from collections import Counter

import numpy as np
import pydicom
import pytest
from PIL import Image

import covidapp
from covidapp.errors import DataError
from covidapp.review.directory import ReviewDirectory
from train.data.dataset import load_records
from train.data.reviewed import assign_splits


@pytest.mark.slow
def test_reviewed_directory_gives_approved_masks_split_by_patient(scans, tmp_path):
    (tmp_path / "scans").mkdir()
    dataset = pydicom.dcmread(scans / "ct-slices/covid-patient1-date2.dcm")
    for index, patient in enumerate("AABCDE"):
        dataset.PatientID, dataset.StudyInstanceUID = f"CANARY-{patient}", pydicom.uid.generate_uid()
        dataset.SOPInstanceUID, dataset.SeriesInstanceUID = pydicom.uid.generate_uid(), pydicom.uid.generate_uid()
        dataset.save_as(tmp_path / f"scans/{index}.dcm")
    covidapp.analyze_cohort(sorted((tmp_path / "scans").iterdir()), tmp_path / "results")
    review = ReviewDirectory(tmp_path / "results")
    case_ids = [row["case"] for row in review.list_cases()]
    analysis = review.open_case(case_ids[0]).current
    corrected = analysis.with_lesions(0, analysis.lesions[0] * (analysis.lungs[0] == 1))
    review.save_decision(case_ids[0], "corrected", analysis=corrected)
    for case_id, status in zip(case_ids[1:], ("accepted", "accepted", "accepted", "excluded"), strict=False):
        review.save_decision(case_id, status, analysis=analysis)
    records = load_records(tmp_path / "results", cache_directory=tmp_path / "cache")
    assert [record.block for record in records] == case_ids[:4]
    assert records[0].split == records[1].split
    assert {record.split for record in records} == {"train", "val", "test"}
    assert "CANARY" not in repr(records)
    with Image.open(records[0].lesion_path) as mask:
        np.testing.assert_array_equal(np.asarray(mask), corrected.lesions[0])


@pytest.mark.parametrize(("patient_count", "held_out_count"), [(3, 1), (7, 1), (30, 6)])
def test_a_fifth_of_the_patients_is_in_each_held_out_split(patient_count, held_out_count):
    counts = Counter(assign_splits(map(str, range(patient_count))).values())
    assert counts == {"train": patient_count - 2 * held_out_count, "val": held_out_count, "test": held_out_count}


def test_too_few_patients_are_rejected():
    with pytest.raises(DataError, match="at least 3 patients, and there are 2"):
        assign_splits(["a", "b", "b"])
