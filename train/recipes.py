"""The recipes: each is a task and its hyperparameters."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covidapp.core.labels import CLASSES, NON_COVID, Modality
from covidapp.models.manifest import ModelSpec, ModelType
from covidapp.models.preprocessing import Preprocessing, RoiType
from train.config import TrainingConfig
from train.initial_weights import find_manifest_entry
from train.networks.default import UNET_STRIDE
from train.networks.encoders import Backbone
from train.tasks.base import Task
from train.tasks.ct_classifier import CtClassifierTask
from train.tasks.ct_unet import CtUNetTask
from train.tasks.input_classifier import OTHER, InputClassifierTask
from train.tasks.paper_classifier import PaperClassifierTask
from train.tasks.roi import LUNG_BOX
from train.tasks.two_path import PATCHES_PER_SLICE, PatchTask, TwoPathTask
from train.tasks.xray_classifier import XrayClassifierTask
from train.tasks.xray_unet import XrayUNetTask

CT, XRAY = Modality.CT, Modality.XRAY
BINARY_CLASSES = (NON_COVID, "covid")
MAX_FINE_TUNING_SAMPLES = 4000
# Without a margin, a slice that was cropped to its lungs gives the same input as a whole one.
CT_LUNGS = replace(LUNG_BOX[CT], size=(112, 96), region=RoiType.LUNGS_ONLY, margin=0, dilation_px=2)
XRAY_LUNGS = replace(
    LUNG_BOX[XRAY], size=(224, 224), region=RoiType.LUNGS_ONLY, equalize_histogram=True, dilation_px=14
)
XRAY_CROP = Preprocessing((224, 224), RoiType.WATERSHED_XRAY, equalize_histogram=True)

CT_UNET = ModelSpec(
    "unet",
    ModelType.UNET,
    CT,
    replace(LUNG_BOX[CT], context_mm=5, is_bilateral=True),
    ("lung", "lesion", "consolidation", "effusion"),
)
XRAY_UNET = ModelSpec("unet", ModelType.UNET, XRAY, replace(LUNG_BOX[XRAY], is_bilateral=True), ("lung", "lesion"))
TWO_PATH = ModelSpec("two-path", ModelType.TWO_PATH, CT, replace(LUNG_BOX[CT], size=(256, 192)), ("healthy", "lesion"))
SCOUT = ModelSpec(
    "scout", ModelType.INPUT_CLASSIFIER, None, Preprocessing((128, 128), RoiType.CONTENT), (CT, XRAY, OTHER)
)


@dataclass(frozen=True)
class Recipe:
    task: Task
    config: TrainingConfig

    def adapt_for_fine_tuning(self, initial_weights: Path) -> "Recipe":
        """For a start from an ONNX file: a lower learning rate, and frozen batch norms, which allow small batches."""
        task, config, entry = self.task, self.config, find_manifest_entry(initial_weights)
        if entry and entry.spec.key == task.spec.key:
            # The model keeps its own input size and preprocessing.
            task = replace(task, spec=entry.spec)
        return Recipe(task, config).override(
            freeze_batch_norm=True,
            frozen_stage_count=2,
            learning_rate=config.learning_rate / (6 if config.use_cosine_decay else 1),
            batch_size=min(config.batch_size, 8),
            samples_per_epoch=config.samples_per_epoch and min(config.samples_per_epoch, MAX_FINE_TUNING_SAMPLES),
        )

    def override(self, *, input_width: int | None = None, **hyperparameters: Any) -> "Recipe":
        """Return a copy with those values that are not None. The input's height follows `input_width`."""
        task, preprocessing = self.task, self.task.spec.preprocessing
        if input_width:
            multiple = UNET_STRIDE if task.spec.model_type in (ModelType.UNET, ModelType.INPUT_CLASSIFIER) else 4
            scale = input_width / preprocessing.size[0]
            width, height = (max(1, round(side * scale / multiple)) * multiple for side in preprocessing.size)
            task = replace(task, spec=replace(task.spec, preprocessing=replace(preprocessing, size=(width, height))))
        changes = {name: value for name, value in hyperparameters.items() if value is not None}
        return Recipe(task, TrainingConfig(**(self.config.model_dump() | changes)))


def create_four_block_paper_task(side: int) -> PaperClassifierTask:
    return PaperClassifierTask(_create_classifier_spec("four-block", CT, Preprocessing((side, side), RoiType.BODY)))


def create_light_paper_task(
    modality: Modality, side: int, *, crop: bool = True, max_degrees: float = 15
) -> PaperClassifierTask:
    region = RoiType.CONTENT if not crop else RoiType.WATERSHED_CT if modality is CT else RoiType.WATERSHED_XRAY
    classes = BINARY_CLASSES if modality is CT else CLASSES
    spec = _create_classifier_spec("light", modality, Preprocessing((side, side), region), classes)
    return PaperClassifierTask(spec, max_degrees)


def _create_classifier_spec(
    name: str, modality: Modality, preprocessing: Preprocessing, classes: tuple[str, ...] = CLASSES
) -> ModelSpec:
    return ModelSpec(name, ModelType.CLASSIFIER, modality, preprocessing, classes)


def _create_config(sample_count: int, batch_size: int, learning_rate: float, **options: Any) -> TrainingConfig:
    """The learning rate decays to nearly 0, so the last epoch is kept; `val` is too small to pick a better one."""
    epochs = 5
    return TrainingConfig(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        samples_per_epoch=sample_count // epochs // batch_size * batch_size,
        weight_decay=0.05,
        ema_decay=0.995,
        keep_best=False,
        **options,
    )


def _create_paper_config(epochs: int, batch_size: int, learning_rate: float = 1e-3, **options: Any) -> TrainingConfig:
    return TrainingConfig(
        epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, use_cosine_decay=False, **options
    )


RECIPES = {
    "ct-teacher": Recipe(
        CtUNetTask(CT_UNET, Backbone.CONVNEXT_TINY), _create_config(130_000, 32, 1.5e-3, encoder_rate_factor=0.15)
    ),
    "xray-teacher": Recipe(
        XrayUNetTask(XRAY_UNET, Backbone.CONVNEXT_TINY), _create_config(90_000, 48, 1.5e-3, encoder_rate_factor=0.1)
    ),
    "xray-teacher-vit": Recipe(
        XrayUNetTask(XRAY_UNET, Backbone.DINOV2_SMALL), _create_config(90_000, 48, 1.5e-3, encoder_rate_factor=0.025)
    ),
    "scout": Recipe(InputClassifierTask(SCOUT), _create_config(200_000, 96, 2e-3)),
    "ct-unet": Recipe(CtUNetTask(CT_UNET), _create_config(300_000, 48, 2e-3)),
    "xray-unet": Recipe(XrayUNetTask(XRAY_UNET), _create_config(160_000, 48, 2e-3, mixup_fraction=0.33)),
    "ct-classifier": Recipe(
        CtClassifierTask(_create_classifier_spec("default", CT, CT_LUNGS), Backbone.CONVNEXT_PICO, zoom=2),
        _create_config(64_000, 64, 2e-4),
    ),
    "xray-classifier": Recipe(
        XrayClassifierTask(_create_classifier_spec("default", XRAY, XRAY_LUNGS), Backbone.EFFICIENTNET),
        _create_config(100_000, 64, 7e-4, mixup_fraction=0.25),
    ),
    "two-path": Recipe(TwoPathTask(TWO_PATH, uses_all_sources=True), _create_config(100_000, 24, 1e-3)),
    "four-block": Recipe(
        CtClassifierTask(_create_classifier_spec("four-block", CT, replace(CT_LUNGS, size=(192, 192), dilation_px=0))),
        _create_config(150_000, 32, 5e-3, max_full_rate_fan_in=460),
    ),
    "light-xray": Recipe(
        XrayClassifierTask(_create_classifier_spec("light", XRAY, XRAY_CROP)), _create_config(100_000, 48, 6e-4)
    ),
    "light-ct": Recipe(
        CtClassifierTask(
            _create_classifier_spec("light", CT, replace(CT_LUNGS, size=(128, 128), dilation_px=0), BINARY_CLASSES),
            types_from_all_sources=True,
        ),
        _create_config(80_000, 48, 6e-4),
    ),
    "two-path-paper": Recipe(
        PatchTask(TWO_PATH), _create_paper_config(1000, 128 // PATCHES_PER_SLICE, 0.01, weight_decay=1e-4, use_sgd=True)
    ),
    "four-block-paper": Recipe(create_four_block_paper_task(512), _create_paper_config(50, 32)),
    "light-xray-paper": Recipe(create_light_paper_task(XRAY, 224, max_degrees=180), _create_paper_config(25, 64)),
    "light-ct-paper": Recipe(create_light_paper_task(CT, 224, max_degrees=180), _create_paper_config(25, 64)),
}
