import csv
import io
import re
from pathlib import Path

import pytest

import covidapp
from covidapp.cli import main
from covidapp.errors import DataError, OptionError
from tests.support.results import create_box_mask, save_mask, write_results

CASES = {
    "001": ("covid", 10),
    "002": ("abnormal", 5),
    "003": ("uncertain", 0),
    "004": (None, 0),
    "005": ("normal", 0),
    "006": ("abnormal", 15),
}
LABELS = "input,label\n001,covid\n002,covid\n003,covid\n004,covid\n005,normal\n006,normal\n"


@pytest.fixture(autouse=True)
def study_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_results(tmp_path / "results", CASES)
    for name in ("001", "002", "004"):
        save_mask(create_box_mask(10), tmp_path / f"references/{name}.png")


@pytest.fixture
def score_labels(tmp_path):
    def write_labels_and_score(text, reference=None, predicted="results", **options):
        (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
        return covidapp.score(predicted, reference, labels="labels.csv", **options)

    return write_labels_and_score


def get_metrics(validation, cohort="all cases"):
    return {
        (row["target"], row["metric"]): row["value"] for row in validation.list_metric_rows() if row["cohort"] == cohort
    }


def read_printed_rows(capsys):
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_sensitivity_and_specificity_are_those_of_the_verdict(score_labels):
    metrics = get_metrics(score_labels(LABELS))
    assert metrics["covid", "sensitivity"] == 1 / 4
    assert metrics["covid", "specificity"] == 1
    assert metrics["abnormal", "sensitivity"] == 2 / 4
    assert metrics["abnormal", "specificity"] == 1 / 2
    assert metrics["abnormal", "indeterminate"] == pytest.approx(2 / 6)
    assert metrics["abnormal", "determinate_sensitivity"] == 1
    assert metrics["abnormal", "ppv"] == pytest.approx(2 / 3)
    assert metrics["abnormal", "auc"] == 5.5 / 8


def test_covid_has_no_auc_against_normal_cases_only(score_labels, capsys):
    assert ("covid", "auc") not in get_metrics(score_labels(LABELS))
    main(["score", "results", "--labels", "labels.csv"])
    rows = {(row["measure"], row["class"]): row["value"] for row in read_printed_rows(capsys)}
    assert rows["sensitivity", "covid"] == "0.25"
    assert rows["auc", "abnormal"] == "0.6875"
    assert not rows.keys() & {("auc", "covid"), ("confusion", "covid"), ("calibration", "covid")}


def test_etiology_auc_uses_the_probability_given_pneumonia(score_labels):
    metrics = get_metrics(score_labels("input,label\n001,covid\n003,covid\n002,pneumonia\n005,normal\n"))
    assert metrics["covid-against-pneumonia", "auc"] == 1 / 2
    assert metrics["covid", "auc"] == 3 / 4


def test_patient_is_positive_if_any_case_is(score_labels):
    validation = score_labels("input,label,patient\n001,covid,a\n003,covid,a\n002,covid,b\n005,normal,c\n")
    assert get_metrics(validation, "by patient")["covid", "sensitivity"] == 1 / 2


@pytest.mark.parametrize("labels", ["input,label\n001,covid\n002,covid\n", "input,patient\n001,a\n002,a\n"])
def test_refused_case_has_dice_zero_with_any_label_table(score_labels, labels):
    validation = score_labels(labels, "references")
    assert get_metrics(validation)["lesions", "dice_mean"] == pytest.approx((1 + 2 / 3 + 0) / 3)
    assert get_metrics(validation)["lesions", "dice_pooled"] == pytest.approx(2 * 15 / 45)
    assert get_metrics(validation)["involvement", "bias"] == -12.5


def test_printed_mean_dice_includes_refused_case(capsys):
    assert main(["score", "results", "references"]) == 1
    mean = next(row for row in read_printed_rows(capsys) if row["row"] == "mean")
    assert float(mean["dice"]) == pytest.approx((1 + 2 / 3 + 0) / 3, abs=1e-6)


def test_lung_masks_are_recognized_without_a_name(tmp_path):
    for name in ("001", "002"):
        save_mask(create_box_mask(19), tmp_path / f"radiologist/{name}.png")
    assert {pair.pair.map_name for pair in covidapp.score("results", "radiologist").scored_pairs} == {"lungs"}
    forced = covidapp.score("results", "radiologist", mask="lesions")
    assert {pair.pair.map_name for pair in forced.scored_pairs} == {"lesions"}


def test_two_case_directories_are_paired_despite_other_images(tmp_path, capsys):
    save_mask(create_box_mask(3), tmp_path / "results/case1/stages/watershed/1-lungs.png")
    assert main(["score", "results/case0", "results/case1"]) == 0
    rows = read_printed_rows(capsys)
    assert {row["mask"]: row["dice"] for row in rows if row["row"] == "pair"} == {"lesions": "0.666667", "lungs": "1.0"}


def test_excluded_case_is_left_out_and_counted(score_labels, tmp_path):
    write_results(tmp_path / "reviewed", {"001": ("covid", 10), "002": ("normal", 0, {"review_status": "excluded"})})
    (tmp_path / "references/004.png").unlink()
    validation = score_labels("input,label\n001,covid\n002,covid\n", "references", "reviewed")
    assert validation.excluded_count == 1
    assert validation.is_complete
    assert get_metrics(validation)["covid", "sensitivity"] == 1
    assert get_metrics(validation)["lesions", "dice_mean"] == 1


def test_ids_without_leading_zeros_match(score_labels):
    assert get_metrics(score_labels(LABELS.replace("00", ""))) == get_metrics(score_labels(LABELS))


@pytest.mark.parametrize(("name", "message"), [("7", "leading zeros.*007 or 07"), ("1.23E+15", "rounded")])
def test_id_that_cannot_be_restored_is_refused_with_its_cause(score_labels, tmp_path, name, message):
    write_results(tmp_path / "padded", {"07": ("covid", 1), "007": ("covid", 1)})
    with pytest.raises(DataError, match=message):
        score_labels(f"input,label\n{name},covid\n", predicted="padded")


@pytest.mark.parametrize(
    "labels",
    [
        "input,rale\n001,4\n002,2\n006,6\n",
        "id;RALE min;RALE max\n001;3;5\n002;1;2\n006;6;8\n",
        "id,rale\n001,3-5\n002,1-2\n006,6-8\n",
    ],
)
def test_grades_give_kappa_and_spearman(score_labels, labels):
    assert get_metrics(score_labels(labels)) == pytest.approx({("rale", "kappa"): 1, ("rale", "spearman"): 1})


def test_invalid_grade_column_is_ignored_with_a_warning(score_labels):
    validation = score_labels("input,label,rale\n001,covid,4\n002,covid,24\n")
    assert "24 in the column rale is above 8" in validation.warnings[-1]
    assert ("rale", "spearman") not in get_metrics(validation)


def test_case_table_keeps_the_label_tables_columns(score_labels):
    cases = score_labels("input,label,Age,status,mrn\n001,covid,61,alive,0042\n", "references").to_pandas("cases")
    expected = {
        "age": 61,
        "status_reference": "alive",
        "status": "ok",
        "mrn": "0042",
        "lesions_dice": 1,
        "p_covid": 0.9,
    }
    assert cases.iloc[0][list(expected)].to_dict() == expected


def test_subgroups_are_measured_apart(score_labels):
    labels = "input,label,Site\n001,covid,A\n002,covid,B\n003,covid,b\n"
    assert get_metrics(score_labels(labels, group_by="Site"), "site: B")["abnormal", "sensitivity"] == 1 / 2
    with pytest.raises(OptionError, match="column 'ward'"):
        score_labels(labels, group_by="ward")


@pytest.mark.slow
def test_report_is_self_contained_and_replaces_only_its_own_files(score_labels, tmp_path):
    directory = tmp_path / "validation"
    directory.mkdir()
    (directory / "cases.csv").write_text("user data")
    score_labels(
        "input,label,rale,note\n001,covid,4,<b>\n002,covid,2,=1+1\n005,normal,0,<b>\n", "references", out=directory
    )
    page = (directory / "report.html").read_text(encoding="utf-8")
    links = set(re.findall(r'download href="(.*?)"', page))
    assert links >= {
        f"figures/{name}.pdf" for name in ("roc", "calibration", "worst-lesions", "bland-altman", "grades")
    }
    files = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
    assert files == links | {"report.html", "cases.1.csv"}
    assert (directory / "cases.1.csv").read_text() == "user data"
    assert not re.search(r'src="(?!data:)|<script|<link', page)
    assert "&lt;b&gt;" in page
    assert "'=1+1" in (directory / "cases.csv").read_text()
    assert '"Sensitivity, %","50.0"' in (directory / "tables/classification.csv").read_text()
    score_labels("input,label\n001,covid\n", out=directory)
    assert not list(directory.glob("figures/*"))
    assert not (directory / "cases.2.csv").exists()


def test_results_of_an_earlier_release_are_scored(score_labels):
    directory = Path(__file__).parents[1] / "stored/results-0.2.0"
    validation = score_labels("case,label\n48ec170caf21f60f,normal\n", directory, directory)
    assert get_metrics(validation)["lungs", "dice_pooled"] == 1
    assert ("abnormal", "specificity") in get_metrics(validation)


@pytest.mark.slow
def test_two_mask_files_get_a_report_without_cases(tmp_path):
    assert main(["score", "results/case1/lesions.png", "references/001.png", "--out", "validation"]) == 0
    assert '"Dice, pooled","0.667"' in (tmp_path / "validation/tables/segmentation.csv").read_text()
