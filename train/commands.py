"""What each command of `python -m train` does with its parsed arguments."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from covidapp.core.labels import LOBES, Modality
from covidapp.errors import DataError
from covidapp.models.evaluation_results import EvaluationResults
from covidapp.models.manifest import ModelType
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory, load_weights
from covidapp.pipeline.options import Options
from covidapp.render.evidence_tables import build_result_tables, format_markdown
from train import report
from train.calibrate import calibrate
from train.calibration.fit import check_classes
from train.classical import fit_classical_methods
from train.config import select_hardware
from train.data import dataset
from train.evaluation import methods
from train.evaluation.exports import evaluate_exports
from train.evaluation.lobes import evaluate_lobes
from train.experiments import classifiers, two_path
from train.experiments.trials import Experiment
from train.fine_tune import fine_tune
from train.initial_weights import find_initial_weights, is_onnx, is_weights_directory
from train.lobes import fit_lobes, load_volumes
from train.plots import plot_reliability_curves
from train.recipes import RECIPES
from train.run import RunContext, is_teacher_task, train_recipe
from train.teachers import load_teacher
from train.working_weights import open_working_weights

# The `TrainingConfig` field that each option sets.
CONFIG_OPTIONS = {
    "epochs": "epochs",
    "samples": "samples_per_epoch",
    "batch": "batch_size",
    "rate": "learning_rate",
    "seed": "seed",
    "minutes": "time_limit_minutes",
    "echo": "echo_factor",
}
EVALUATIONS = {
    "default": methods.evaluate_default_models,
    "exports": evaluate_exports,
    "segmenters": methods.evaluate_segmenters,
    "classifiers": methods.evaluate_classifiers,
    "chain": methods.evaluate_chain,
}
EVALUATION_NAMES = [*EVALUATIONS, LOBES]
EXPERIMENTS = {
    "two-path-inputs": two_path.compare_inputs,
    "two-path-patches": two_path.compare_patch_sizes,
    "four-block": classifiers.run_four_block_splits,
    "light-ct": classifiers.run_light_ct_folds,
    "light-xray": classifiers.run_light_xray_folds,
}


def run_recipe(arguments: Namespace) -> None:
    recipe = RECIPES[arguments.recipe]
    teachers = [load_teacher(path, recipe.task.spec.modality) for path in arguments.teacher]
    context = _create_context(arguments, arguments.recipe, [teacher.argument for teacher in teachers])
    initial_weights = find_initial_weights(arguments.start_from, recipe.task.spec) if arguments.start_from else None
    if initial_weights and is_onnx(initial_weights):
        recipe = recipe.adapt_for_fine_tuning(initial_weights)
    recipe = recipe.override(input_width=arguments.size, **_get_config_overrides(arguments))
    spec = recipe.task.spec
    records = _load_records(arguments, spec.modality)
    if spec.name == Options.classifier:
        check_classes(
            record for record in records if record.modality is spec.modality and record.split in ("val", "outside")
        )
    model = train_recipe(arguments.recipe, recipe, records, context, initial_weights=initial_weights, teachers=teachers)
    run_directory = arguments.runs / arguments.recipe
    if is_teacher_task(recipe.task):
        print(f"The teacher is trained. Distil it with --teacher {run_directory}.")
    elif not arguments.no_export:
        weights_directory = _open_weights(arguments).directory
        model.export(weights_directory)
        if spec.model_type is ModelType.CLASSIFIER and spec.modality:
            _calibrate_classifier(records, load_weights(weights_directory), spec.modality, spec.name)
        run_report(arguments)
        print(f"{spec.key} is in {weights_directory}, and its curves are in {run_directory}.")


def run_fine_tuning(arguments: Namespace) -> None:
    context, weights = _create_context(arguments, "fine-tune"), _open_weights(arguments)
    print(fine_tune(_load_records(arguments), context, weights, **_get_config_overrides(arguments)))
    run_report(arguments)
    print(f"The new weights are in {weights.directory}. Use them only if they did better.")


def run_lobe_fitting(arguments: Namespace) -> None:
    fit_lobes(arguments.data, _open_weights(arguments))
    run_report(arguments)


def run_classical_fitting(arguments: Namespace) -> None:
    fit_classical_methods(_load_records(arguments), _open_weights(arguments))


def run_calibration(arguments: Namespace) -> None:
    records, weights = _load_records(arguments), _open_weights(arguments)
    for modality in Modality:
        if any(record.modality is modality for record in records):
            for name in weights.list_model_names(ModelType.CLASSIFIER, modality=modality):
                if not arguments.only or name in arguments.only:
                    _calibrate_classifier(records, weights, modality, name)
    run_report(arguments)


def run_evaluation(arguments: Namespace) -> None:
    records, weights, results = _load_records(arguments), _open_weights(arguments), EvaluationResults()
    if not any(record.split == "test" for record in records):
        raise DataError("There is nothing to measure: no row has the split 'test'.")
    for name in arguments.only or EVALUATION_NAMES:
        if name == LOBES:
            part_results = evaluate_lobes(load_volumes(arguments.data, ["test"]), weights)
        else:
            part_results = EVALUATIONS[name](records, weights)
        # Each part is saved at once, so that an interrupted run keeps the finished parts.
        report.save_results(part_results, weights.directory)
        results.update(part_results)
    _print_tables(results)
    if results.reliability_curves:
        arguments.runs.mkdir(parents=True, exist_ok=True)
        plot_reliability_curves(results.reliability_curves, arguments.runs / "reliability.png")
    run_report(arguments)


def run_experiment(arguments: Namespace) -> None:
    experiment = Experiment(
        _load_records(arguments),
        _create_context(arguments, "experiment"),
        input_width=arguments.size,
        epochs=arguments.epochs,
        patch_sizes=two_path.PATCH_SIZE_GRID if arguments.whole_grid else arguments.patches or (),
    )
    EXPERIMENTS[arguments.name](experiment)
    experiment.save_results(_open_weights(arguments).directory)
    _print_tables(experiment.results)
    run_report(arguments)


def run_report(arguments: Namespace) -> None:
    report.update_documents(_open_weights(arguments).directory, arguments.documents)


def _print_tables(results: EvaluationResults) -> None:
    for table in build_result_tables(results).values():
        print(f"{table.title}\n\n{format_markdown(table)}")


def _load_base_weights(arguments: Namespace) -> ModelRegistry:
    """Return the weights directory that --start-from names, or else the bundled weights."""
    source = arguments.start_from
    is_directory = source and (is_weights_directory(source) or not hasattr(arguments, "recipe"))
    return load_weights(source if is_directory else get_bundled_weights_directory())


def _open_weights(arguments: Namespace) -> ModelRegistry:
    return open_working_weights(Path(arguments.weights or arguments.runs / "weights"), _load_base_weights(arguments))


def _create_context(arguments: Namespace, name: str, teacher_arguments: list[str] | None = None) -> RunContext:
    hardware = select_hardware(arguments.device, arguments.workers)
    print(f"Training on {hardware.device_name}, with {hardware.worker_count} data loading workers.", flush=True)
    words = ["python -m train", name, "--data DATA"]
    for option in (*CONFIG_OPTIONS, "size"):
        if (value := getattr(arguments, option, None)) is not None:
            words.append(f"--{option} {value}")
    words += ["--start-from START"] if arguments.start_from else []
    words += ["--teacher", *teacher_arguments] if teacher_arguments else []
    return RunContext(arguments.runs, _load_base_weights(arguments), hardware, " ".join(words))


def _get_config_overrides(arguments: Namespace) -> dict[str, Any]:
    return {field: getattr(arguments, option) for option, field in CONFIG_OPTIONS.items()}


def _load_records(arguments: Namespace, modality: Modality | None = None) -> list[dataset.DatasetRecord]:
    return dataset.load_records(arguments.data, modality, arguments.runs / dataset.SLICE_CACHE_NAME)


def _calibrate_classifier(
    records: list[dataset.DatasetRecord], weights: ModelRegistry, modality: Modality, name: str
) -> None:
    """Only the default classifier cannot be served without a calibration."""
    try:
        print(calibrate(records, weights, modality, name))
    except DataError as error:
        if name == Options.classifier:
            raise
        print(f"train: {modality}-{name} was not calibrated. {error}", file=sys.stderr)
