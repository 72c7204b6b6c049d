"""Several methods or weights on the same cases, each validated and compared with the first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from covidapp.core.labels import Modality
from covidapp.core.text import join_words
from covidapp.errors import DataError, OptionError
from covidapp.evaluation.bootstrap import Estimate
from covidapp.export.table import CsvRow
from covidapp.models.evaluation_results import CHAIN_METHOD, DEFAULT_METHOD
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.baseline_methods import CHAINS
from covidapp.pipeline.options import ROLES, Options, list_method_names
from covidapp.readers.label_table import read_label_table
from covidapp.validation.endpoints import measure_difference
from covidapp.validation.rows import select_data_frame
from covidapp.validation.study import Validation, score_study, validate_arguments

if TYPE_CHECKING:
    from pandas import DataFrame


class Method(NamedTuple):
    """`name` is also the name of its output directory."""

    name: str
    options: Options
    weights: ModelRegistry


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """The result of `covidapp.benchmark`. `validations` are by method name, and the first is the baseline."""

    methods: Sequence[Method]
    validations: Mapping[str, Validation]

    def __repr__(self) -> str:
        return f"<Benchmark of {join_words(list(self.validations))}>"

    @property
    def baseline(self) -> Validation:
        return self.validations[self.methods[0].name]

    def to_pandas(self, table_name: str = "metrics") -> "DataFrame":
        """Return the table "metrics" or "cases" of all methods, as in the report's CSV files. Raises `OptionError`."""
        return select_data_frame({"metrics": self.list_metric_rows, "cases": self.list_case_rows}, table_name)

    @cached_property
    def differences(self) -> dict[tuple[str, str, str, str], Estimate | None]:
        """Each method minus the baseline, by method, cohort, target and metric."""
        differences = {}
        for method in self.methods[1:]:
            for name, (cases, results) in self.validations[method.name].cohorts.items():
                baseline_cases, baseline_results = self.baseline.cohorts.get(name, ([], []))
                baselines = {result.endpoint.key: result for result in baseline_results}
                # Subgroups by a predicted value, such as the verdict, have other cases for each method.
                if self._has_same_cases(method.name, name):
                    for result in results:
                        if baseline := baselines.get(result.endpoint.key):
                            difference = measure_difference(result, cases, baseline, baseline_cases)
                            differences[method.name, name, *result.endpoint.key] = difference
        return differences

    def list_metric_rows(self) -> list[CsvRow]:
        rows = []
        for name, validation in self.validations.items():
            for row in validation.list_metric_rows():
                difference = self.differences.get((name, row["cohort"], row["target"], row["metric"]))
                values = (difference.value, difference.low, difference.high) if difference else (None,) * 3
                cells = dict(zip(("difference", "difference_low", "difference_high"), values, strict=True))
                rows.append({"method": name} | row | cells)
        return rows

    def list_case_rows(self) -> list[CsvRow]:
        return [
            {"method": name}
            | {"method_reference" if column == "method" else column: cell for column, cell in row.items()}
            for name, validation in self.validations.items()
            for row in validation.list_case_rows()
        ]

    def _has_same_cases(self, method: str, cohort: str) -> bool:
        return self.validations[method].subgroups.get(cohort) == self.baseline.subgroups.get(cohort)


def run_benchmark(
    analyze: Callable[[Method], Path],
    baseline: Method,
    other_weights: Sequence[ModelRegistry],
    method_names: Sequence[str],
    reference: Path | None,
    labels: Path | None,
    *,
    requested_map: str | None,
    group_column: str | None,
) -> Benchmark:
    """Analyse and score the cohort with each method. `covidapp.benchmark` documents the parameters and errors.

    `analyze` runs one method on the cohort, and returns its results directory.
    """
    # The analyses take long, so the arguments are checked before them.
    validate_arguments(reference, labels, requested_map)
    if labels:
        read_label_table(labels)
    _select_methods([method for modality in Modality for method in _list_methods(baseline, modality)], method_names)

    def validate_method(method: Method, default_map: str | None) -> Validation:
        return score_study(
            analyze(method),
            reference,
            labels,
            requested_map=requested_map,
            default_map=default_map,
            group_column=group_column,
        )

    first = validate_method(baseline, None)
    modalities = {case.modality for case in first.labelled_results if case.modality}
    if len(modalities) != 1:
        raise DataError(
            "The cohort has both CT and X-ray cases, whose methods differ. Benchmark each, or set the modality."
            if modalities
            else f"Every case was refused. See results.csv in {first.predicted}."
        )
    alternatives = list(_list_methods(baseline, modalities.pop())) if method_names or not other_weights else []
    methods = [baseline, *_select_methods(alternatives, method_names)]
    methods += [
        Method(f"weights-{number}", baseline.options, weights) for number, weights in enumerate(other_weights, 1)
    ]
    validations = {method.name: validate_method(method, first.default_map) for method in methods[1:]}
    return Benchmark(methods, _retain_common_cases({baseline.name: first} | validations))


def _list_methods(baseline: Method, modality: Modality) -> Iterator[Method]:
    """Yield each method in place of one step of `baseline`, and then the published chain."""
    names = {role: list_method_names(role, baseline.weights, modality) for role in ROLES}
    for role in ROLES:
        for name in names[role]:
            if name != getattr(baseline.options, role):
                yield Method(name, replace(baseline.options, **{role: name}), baseline.weights)  # type: ignore[arg-type]
    if all(getattr(CHAINS[modality], role) in names[role] for role in ROLES):
        chain = replace(CHAINS[modality], modality=baseline.options.modality, sampled=baseline.options.sampled)
        yield Method(CHAIN_METHOD, chain, baseline.weights)


def _select_methods(methods: Sequence[Method], names: Sequence[str]) -> list[Method]:
    known_names = dict.fromkeys([DEFAULT_METHOD, *(method.name for method in methods)])
    if unknown_names := [name for name in names if name not in known_names]:
        raise OptionError(
            f"There is no method '{unknown_names[0]}' for these scans. Choose from: {', '.join(known_names)}."
        )
    return [method for method in methods if not names or method.name in names]


def _retain_common_cases(validations: Mapping[str, Validation]) -> dict[str, Validation]:
    """A case that a review excluded from one method's results is excluded from all."""
    inputs = set.intersection(*({case.row["input"] for case in item.cases} for item in validations.values()))
    retained = {}
    for name, validation in validations.items():
        cases = [case for case in validation.cases if case.row["input"] in inputs]
        retained[name] = replace(
            validation,
            cases=cases,
            excluded_count=validation.excluded_count + len(validation.cases) - len(cases),
            scored_pairs=[
                scored for scored in validation.scored_pairs if not scored.pair.case or scored.pair.name in inputs
            ],
        )
    return retained
