import shutil

import pytest

import covidapp
from covidapp.errors import DataError, OptionError
from covidapp.models.weights import load_weights
from covidapp.pipeline.options import Options
from covidapp.validation.benchmark import Method, run_benchmark
from tests.support.results import create_box_mask, save_mask, write_results


@pytest.fixture
def run_stub_benchmark(tmp_path):
    """Run a benchmark of given results, in which every method but the default finds half of each lesion."""
    for name in "abc":
        save_mask(create_box_mask(10), tmp_path / f"lesions/{name}.png")

    def run_methods(names=(), other_weights=(), last_cells=()):
        def write_method_results(method):
            width = 10 if method.name == "default" else 5
            cases = {"a": ("covid", width), "b": ("covid", width), "c": ("covid", width, dict(last_cells))}
            return write_results(tmp_path / method.name, cases)

        baseline = Method("default", Options(), load_weights())
        reference = tmp_path / "lesions"
        return run_benchmark(
            write_method_results, baseline, other_weights, names, reference, None, requested_map=None, group_column=None
        )

    return run_methods


def test_every_method_of_the_modality_is_compared_with_the_default(run_stub_benchmark):
    dice = run_stub_benchmark().to_pandas().query("metric == 'dice_mean'").set_index("method")
    assert list(dice.index) == ["default", "saliency", "light", "watershed", "chain"]
    differences = dice.loc["chain", ["difference", "difference_low", "difference_high"]]
    assert differences.tolist() == pytest.approx([2 / 3 - 1] * 3)


def test_other_weights_replace_the_methods(run_stub_benchmark):
    assert list(run_stub_benchmark(other_weights=[load_weights()]).validations) == ["default", "weights-1"]


def test_unknown_method_is_refused_before_any_analysis(run_stub_benchmark, tmp_path):
    with pytest.raises(OptionError, match=r"no method 'chian'.*chain"):
        run_stub_benchmark(["chian"])
    assert not (tmp_path / "default").exists()


def test_cohort_of_two_modalities_is_refused(run_stub_benchmark):
    with pytest.raises(DataError, match="both CT and X-ray"):
        run_stub_benchmark(last_cells={"modality": "ct"})


@pytest.mark.slow
def test_python_api_analyzes_and_scores_a_cohort(scans, covid_slice, tmp_path):
    (tmp_path / "scans").mkdir()
    shutil.copy(scans / "ct-slices/covid-patient1-date2.dcm", tmp_path / "scans/a.dcm")
    (tmp_path / "scans/b.png").touch()
    (tmp_path / "labels.csv").write_text("input,label\na,covid\nb,covid\n")
    cohort = covidapp.analyze_cohort(tmp_path / "scans", tmp_path / "results")
    assert cohort.to_pandas().status.tolist() == ["ok", "refused"]
    assert cohort.to_pandas().involvement_pct[0] == pytest.approx(covid_slice.involvement_pct, abs=1e-3)
    metrics = covidapp.score(cohort, labels=tmp_path / "labels.csv").to_pandas().set_index(["target", "metric"])
    assert metrics.loc[("abnormal", "sensitivity"), "value"] == 0.5
