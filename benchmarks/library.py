"""Benchmarks of the published methods, the Python API and training."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import SimpleITK as sitk
from PIL import Image
from skfuzzy.cluster import cmeans
from skimage.segmentation import chan_vese

import covidapp
from benchmarks import inputs, peers
from benchmarks.timing import BenchmarkContext, Timing, measure_median_seconds
from covidapp.core.box import Box
from covidapp.core.labels import LESIONS, LUNGS, Lesion
from covidapp.core.resample import resize_image
from covidapp.core.sampling import subsample_evenly
from covidapp.evaluation.mask_metrics import score_masks
from covidapp.export.masks import write_masks
from covidapp.export.report import render_report
from covidapp.export.seg import write_seg
from covidapp.methods import fuzzy
from covidapp.models.two_path import GLOBAL_PATCH_SIZE, STRIDE
from covidapp.models.weights import load_weights
from covidapp.pipeline.anatomy import analyze_anatomy
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.pipeline.run import apply_corrections
from covidapp.ui.tabs.surface import plot_surfaces
from train.config import select_hardware
from train.data.dataset import load_records
from train.loop import Trainer
from train.networks.two_path import TwoPathNet
from train.recipes import RECIPES

TRAINING_SAMPLE_COUNT = 128


def benchmark_study(context: BenchmarkContext) -> Iterator[Timing]:
    scan = covidapp.read(inputs.create_dicom_study(context.scans_directory, context.work_directory / "300", 300))
    analysis, spacing = covidapp.analyze(scan), ((scan.slice_mm or (1,))[0], *(scan.pixel_mm or (1, 1)))
    segment_lungs = partial(covidapp.segment_lungs, scan.pixels, spacing=spacing)
    yield peers.time_against_lungmask(
        "`segment_lungs`, 300 slices in memory",
        lambda: (measure_median_seconds(segment_lungs, 1, warm_up=False), 0),
        300,
        2,
    )
    index = analysis.most_affected_slice

    def apply_stroke(name: str, label: int) -> None:
        mask = analysis.canonical_masks[name].copy()
        mask[index, 250:260] = label * (analysis.canonical_masks[LUNGS][index, 250:260] > 0)
        apply_corrections(analysis, {name: mask}, [index], load_weights())

    for description, name, label in (
        ("A lesion stroke to its measurements, 300 slices", LESIONS, Lesion.CONSOLIDATION.value),
        ("A lung stroke to its lobes and measurements, 300 slices", LUNGS, 0),
    ):
        yield Timing(description, measure_median_seconds(partial(apply_stroke, name, label)))


def benchmark_methods(context: BenchmarkContext) -> Iterator[Timing]:
    analysis = covidapp.analyze(context.scans_directory / "examples/ct-covid-1.dcm")
    grayscale, full_mask = analysis.scan.get_windowed_slice(0), np.ones((512, 512), bool)
    lungs = BaselineMethodOutputs.from_analysis(analysis, load_weights()).two_path.channels.lungs
    lattice = Box.from_mask(lungs).crop(lungs)[::STRIDE, ::STRIDE]
    seconds_per_patch = peers.create_inference_timer(TwoPathNet(), 3, GLOBAL_PATCH_SIZE, 64)()
    dense_seconds = measure_median_seconds(
        lambda: BaselineMethodOutputs.from_analysis(analysis, load_weights()).two_path
    )
    for description, patch_description, count in (
        ("Two-path CNN on one slice", "lattice points that it computes", lattice.size),
        ("The same", "of those that lie in the lungs", int(lattice.sum())),
        ("The same", "lung pixels that it labels", int(lungs.sum())),
    ):
        yield Timing(
            description,
            dense_seconds,
            f"patch by patch, extrapolated to the {count:,} {patch_description}",
            count * seconds_per_patch,
        )

    values, cmeans_results = grayscale.ravel().astype(float), []
    initial_memberships = fuzzy.initialize_memberships(values, fuzzy.CLUSTER_COUNT)
    baseline_seconds = measure_median_seconds(
        lambda: cmeans_results.append(
            cmeans(values[None], fuzzy.CLUSTER_COUNT, 2, 5e-3, 100, init=initial_memberships)
        ),
        1,
        warm_up=False,
    )
    labels = 1 + cmeans_results[0][0].ravel().argsort().argsort()[cmeans_results[0][1].argmax(0)]
    agreement = (fuzzy.assign_fuzzy_clusters(grayscale, full_mask).ravel() == labels).mean()
    yield Timing(
        f"Fuzzy clusters, 512² ({agreement:.1%} of labels equal)",
        measure_median_seconds(lambda: fuzzy.assign_fuzzy_clusters(grayscale, full_mask)),
        "`skfuzzy.cmeans`",
        baseline_seconds,
    )

    baseline_seconds = measure_median_seconds(lambda: chan_vese(grayscale / 255), 1, warm_up=False)
    yield Timing(
        "Level set on a 512² slice",
        measure_median_seconds(lambda: BaselineMethodOutputs.from_analysis(analysis, load_weights()).saliency),
        "`chan_vese`",
        baseline_seconds,
    )


def benchmark_features(context: BenchmarkContext) -> Iterator[Timing]:
    study = covidapp.analyze(context.scans_directory / "studies/ct-covid")
    xray, ct_slice = (
        covidapp.read(context.scans_directory / "examples" / name) for name in ("cxr-covid.png", "ct-covid-1.dcm")
    )
    Image.fromarray(resize_image(xray.get_windowed_slice(0), (5000, 5000))).save(
        context.work_directory / "large.png", compress_level=1
    )
    operations: dict[str, Callable[[], object]] = {
        "analyse one CT slice": lambda: covidapp.analyze(ct_slice),
        "analyse one X-ray": lambda: covidapp.analyze(xray),
        "read and analyse a 5,000² X-ray": lambda: covidapp.analyze(context.work_directory / "large.png"),
        "analyse 67 slices": lambda: covidapp.analyze(study.scan),
        "read 67 slices, JPEG Lossless": lambda: covidapp.read(context.scans_directory / "studies/ct-covid"),
    }
    for suffix in ("nii.gz", "nrrd", "mha"):
        sitk.WriteImage(sitk.GetImageFromArray(study.scan.pixels), context.work_directory / f"scan.{suffix}")
        operations[f"read them as .{suffix}"] = partial(covidapp.read, context.work_directory / f"scan.{suffix}")
    operations |= {
        "write their masks": lambda: write_masks(study, context.work_directory),
        "write their DICOM SEG": lambda: write_seg(study, context.work_directory / "seg.dcm"),
        "estimate their lobes": lambda: analyze_anatomy(study.scan, study.prepared, study.lungs, load_weights()),
        "make their report": lambda: render_report(study, "case"),
        "make their 3D view": lambda: plot_surfaces(study),
        "draw one slice's stages": lambda: covidapp.draw_stages(study),
        "score their lesion mask": lambda: score_masks(study.lesions, np.roll(study.lesions, 3, axis=2)),
    }
    for name, operation in operations.items():
        yield Timing(name[0].upper() + name[1:], measure_median_seconds(operation, 3))


def benchmark_training(context: BenchmarkContext) -> Iterator[Timing]:
    """Time the second epoch on the CPU, with annotated records only, so that no mask has to be computed."""
    records = load_records(context.data_directory, cache_directory=context.work_directory / "slices")
    annotated = [record for record in records if record.lung_path and record.lesion_path]
    for name in ("ct-unet", "xray-unet", "light-xray"):
        recipe = RECIPES[name].override(epochs=2, samples_per_epoch=TRAINING_SAMPLE_COUNT)
        selected = recipe.task.select_records(annotated)
        subset = subsample_evenly([record for record in selected if record.split == "train"], TRAINING_SAMPLE_COUNT)
        subset.append(next(record for record in selected if record.split == "val"))
        history = Trainer(recipe.task, recipe.config, context.work_directory / name, select_hardware("cpu")).fit(subset)
        yield Timing(f"{name}, one image", history[-1]["seconds"] / TRAINING_SAMPLE_COUNT)
