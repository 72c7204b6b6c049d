from pathlib import Path

import pytest

from covidapp.errors import DataError
from covidapp.readers.label_table import read_label_table
from covidapp.readers.pairing import match_names, normalize_path, parse_mask_path


@pytest.mark.parametrize(
    ("path", "name", "map_name"),
    [
        ("P1.NII.GZ", ("p1",), None),
        ("p1_lung_mask.nii.gz", ("p1",), "lungs"),
        ("p1_lungmask.nii.gz.seg.nrrd", ("p1",), "lungs"),
        ("p1/lesions.png", ("p1",), "lesions"),
        ("Infection_Mask/p1.5.seg.nrrd", ("p1.5",), "lesions"),
        ("lung-study-2/p1_0000.nii.gz", ("lung-study-2", "p1"), None),
    ],
)
def test_parse_mask_path_extracts_case_and_map_names(path, name, map_name):
    mask = parse_mask_path(Path("top", path), Path("top"))
    assert (mask.name, mask.map_name) == (name, map_name)


@pytest.mark.parametrize(
    ("cases", "candidates", "expected_matches", "expected_ambiguous"),
    [
        (["x/p1.nii", "x/p10.nii"], ["p10", "P1.nii.gz"], {0: 1, 1: 0}, set()),
        (["x/p1/2020/CT", "x/p2.zip"], ["p2", "p1"], {0: 1, 1: 0}, set()),
        (["a/chest.jpg", "b/chest.jpg"], ["chest"], {}, {0, 1}),
        (["a/chest.jpg", "b/chest.jpg"], ["b/chest"], {1: 0}, set()),
        (["p1/day1", "p1/day2", "p2/day1"], ["p1"], {}, {0, 1}),
        (["/data/1/1.nii", "/data/1/2.nii"], ["1", "2"], {0: 0, 1: 1}, set()),
        (["scans/p1.png"], [r"C:\data\scans\p1.png"], {0: 0}, set()),
        (["p1.png"], ["p1.nii", "p1.nrrd"], {}, {0}),
        (["1/2.png", "2/1.png"], ["1", "2"], {}, {0, 1}),
        (["p1_ct.nii", "p2_lung.nii"], ["p2", "p1"], {0: 1, 1: 0}, set()),
        (["covid/images/1.png", "normal/images/1.png"], ["normal/1", "covid/1"], {0: 1, 1: 0}, set()),
    ],
)
def test_match_names_pairs_unique_matches_and_reports_ambiguous_ones(
    cases, candidates, expected_matches, expected_ambiguous
):
    matches, ambiguous_indices = match_names([normalize_path(case) for case in cases], map(normalize_path, candidates))
    assert matches == expected_matches
    assert ambiguous_indices == expected_ambiguous


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("input,label\nMüller,covid\nb,non-covid\n", "utf-8"),
        ("sep=;\r\nOur study\r\n\r\nFile Name;Diagnosis;\r\nMüller; COVID-19 ;\r\n;;\r\nb;Non COVID;\r\n", "cp1252"),
        ("name,class\nMüller,COVID+\nb,COVID-\n", "utf-8-sig"),
        ("id\tCOVID\nMüller\t1.0\nb\tno\n", "utf-16"),
    ],
)
def test_read_label_table_accepts_spreadsheet_dialects(tmp_path, text, encoding):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    assert [row[:3] for row in read_label_table(tmp_path / "labels.csv")] == [
        ("Müller", "covid", ""),
        ("b", "non-covid", ""),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"input,label\na,1\n", "line 2.*name the column covid"),
        (b"input,label\na,flu\n", "'flu' is none of"),
        (b"input,label\na,covid?\n", "is none of"),
        (b"input,covid\na,-1\n", "is none of"),
        (b"a,covid\n", "must name the columns"),
        (b"PK\x03\x04" + bytes(range(256)), "Save it as CSV"),
    ],
)
def test_read_label_table_rejects_invalid_table_with_reason(tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_label_table(tmp_path / "labels.csv")


def test_case_named_only_by_its_file_type_is_paired():
    cases = [normalize_path("/data/ct.nii"), normalize_path("/data/p2.nii")]
    assert match_names(cases, [("p2",), ("ct",)]) == ({0: 1, 1: 0}, set())
