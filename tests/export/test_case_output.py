import json
import re

import numpy as np
import pytest
from PIL import Image

import covidapp
from covidapp.export import table
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record
from covidapp.export.record_types import Record, ScanRecord


@pytest.fixture(scope="module")
def case_directory(covid_slice, tmp_path_factory):
    directory = tmp_path_factory.mktemp("case")
    covidapp.write_case(covid_slice, directory, case="case-1")
    return directory


def read_mask(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_record_lists_every_written_file(case_directory):
    expected = ["effusion.png", "lesions.png", "lungs.png", "overlay.jpg", "report.html"]
    assert sorted(read_record(case_directory)["files"]) == expected
    assert sorted(file.name for file in case_directory.iterdir()) == [*expected, "result.json"]


def test_mask_files_equal_masks(covid_slice, case_directory):
    for name, mask in covid_slice.masks.items():
        expected = covid_slice.scan.grid.to_stored(mask)[0]
        np.testing.assert_array_equal(read_mask(case_directory / f"{name}.png"), expected)


def test_record_row_and_report_agree_with_mask_files(case_directory):
    lungs, lesions = read_mask(case_directory / "lungs.png"), read_mask(case_directory / "lesions.png") > 0
    expected_pct = 100 * lesions[lungs > 0].mean()
    assert 1 < expected_pct < 99
    record = read_record(case_directory)
    row = table.build_row(record)
    assert record["involvement_pct"] == pytest.approx(expected_pct, abs=1e-4)
    assert row["right_involvement_pct"] == pytest.approx(100 * lesions[lungs == 1].mean(), abs=1e-4)
    assert row["left_involvement_pct"] == pytest.approx(100 * lesions[lungs == 2].mean(), abs=1e-4)
    report = (case_directory / "report.html").read_text(encoding="utf-8")
    assert f"{expected_pct:.1f}% of the lungs is involved" in report
    assert f"<h1>{record['wording']}</h1>" in report


def test_record_and_row_have_declared_keys(case_directory):
    record = json.loads((case_directory / "result.json").read_bytes())
    assert list(record) == list(Record.__annotations__)
    assert list(record["scan"]) == list(ScanRecord.__annotations__)
    assert set(table.build_row(record)) <= set(table.list_columns())


def test_validated_record_equals_stored_record(case_directory):
    stored = json.loads((case_directory / "result.json").read_bytes())
    assert json.loads(json.dumps(read_record(case_directory))) == stored


def test_record_with_wrong_type_is_malformed(case_directory, tmp_path):
    stored = json.loads((case_directory / "result.json").read_bytes())
    stored["measurements"]["both"]["mean_hu"] = "low"
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(MALFORMED_RECORD_ERRORS, match="mean_hu"):
        read_record(tmp_path)


def test_report_is_self_contained(case_directory):
    urls = re.findall(r'(?:src|href)="([^",]*)', (case_directory / "report.html").read_text(encoding="utf-8"))
    assert urls == ["data:image/jpeg;base64"]


def test_write_case_replaces_previous_output(covid_slice, tmp_path):
    covidapp.write_case(covid_slice, tmp_path)
    (tmp_path / "lobes.png").touch()
    record = covidapp.write_case(covid_slice.with_lesions(0, np.zeros_like(covid_slice.lesions[0])), tmp_path)
    assert json.loads((tmp_path / "result.json").read_bytes()) == json.loads(json.dumps(record))
    assert record["case"] == tmp_path.name
    assert record["involvement_pct"] == 0
    assert record["edited_slices"] == [0]
    assert not read_mask(tmp_path / "lesions.png").any()
    assert not (tmp_path / "lobes.png").exists()
    assert "Edited: the masks of 1 slice" in (tmp_path / "report.html").read_text(encoding="utf-8")
