"""Loss terms and validation metrics. Masks and their logits have the shape (batch, rows, columns)."""

import torch
from torch import Tensor
from torch.nn import functional

IGNORE_INDEX = -100
# Pixels added to both sides of a Dice ratio, for a batch and for one image.
BATCH_DICE_SMOOTHING, IMAGE_DICE_SMOOTHING = 50, 4


def compute_mask_loss(logits: Tensor, target: Tensor, weight: Tensor, *, pos_weight: float = 1.0) -> Tensor:
    """Return cross-entropy plus soft Dice over the batch. `weight` is the loss weight of each pixel."""
    cross_entropy = functional.binary_cross_entropy_with_logits(
        logits, target, weight, reduction="sum", pos_weight=torch.full_like(logits[:1, :1, :1], pos_weight)
    )
    probability = logits.sigmoid() * weight
    overlap, total = (probability * target).sum(), probability.sum() + (target * weight).sum()
    dice = (2 * overlap + BATCH_DICE_SMOOTHING) / (total + BATCH_DICE_SMOOTHING)
    return cross_entropy / weight.sum().clamp(min=1) + 1 - dice


def compute_image_dice_loss(logits: Tensor, target: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """Return the Dice loss of each image, which gives a small lesion as much weight as a large one.

    With squared terms its minimum is at the target also for soft targets.
    """
    probability = logits.sigmoid()
    error = (weight * (probability - target).square()).sum((1, 2))
    return error / ((weight * (probability.square() + target.square())).sum((1, 2)) + IMAGE_DICE_SMOOTHING)


def compute_soft_mask_loss(logits: Tensor, teacher_logits: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """Return the distance from a teacher's map: cross-entropy, and Dice for each image and for the batch."""
    target = teacher_logits.sigmoid()
    cross_entropy = (weight * functional.binary_cross_entropy_with_logits(logits, target, reduction="none")).mean()
    probability = logits.sigmoid()
    error, total = (weight * (probability - target).square()).sum(), (weight * (probability**2 + target**2)).sum()
    batch_dice = error / (total + BATCH_DICE_SMOOTHING)
    return 4 * cross_entropy + batch_dice + compute_image_dice_loss(logits, target, weight).mean()


def pool_opacity_logit(lesion_logits: Tensor, lungs: Tensor, pixel_fraction: float) -> Tensor:
    """Return each image's logit of having a lesion: the mean of its highest logits within the soft mask `lungs`."""
    masked = (lesion_logits - 20 * (1 - lungs)).flatten(1)
    return masked.topk(max(round(pixel_fraction * masked.shape[1]), 1)).values.mean(1)


def compute_presence_loss(opacity_logits: Tensor, has_opacity: Tensor) -> Tensor:
    """Return the multiple-instance loss for image labels of 0 or 1. Negative labels are ignored."""
    target = has_opacity.clamp(min=0)
    return functional.binary_cross_entropy_with_logits(opacity_logits, target, (has_opacity >= 0).float())


def compute_size_constraint_loss(lesion_logits: Tensor, lungs: Tensor, bounds: Tensor) -> Tensor:
    """Return how far each image's lesion fraction is outside its (lower, upper) `bounds`, on a square-root scale."""
    probability = lesion_logits.sigmoid()
    # The straight-through estimator constrains the thresholded mask, which is what the pipeline measures.
    mask = probability + ((lesion_logits > 0).float() - probability).detach()
    root = ((mask * lungs).sum((1, 2)) / lungs.sum((1, 2)).clamp(min=1) + 1e-3).sqrt()
    lower, upper = (bounds + 1e-3).sqrt().T
    return ((lower - root).relu() + (root - upper).relu()).mean()


def compute_class_loss(logits: Tensor, target: Tensor, smoothing: float = 0.0) -> Tensor:
    total = functional.cross_entropy(
        logits, target, ignore_index=IGNORE_INDEX, label_smoothing=smoothing, reduction="sum"
    )
    return total / (target != IGNORE_INDEX).sum().clamp(min=1)


def count_dice_terms(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    predicted, ground_truth = (logits > 0) * weight, (target > 0.5) * weight
    return torch.stack([2 * (predicted * ground_truth).sum(), predicted.sum() + ground_truth.sum()])[None]


def count_recall_terms(predicted: Tensor, target: Tensor, class_count: int) -> Tensor:
    """Return one row per class, so that their mean is the balanced accuracy."""
    is_member = target == torch.arange(class_count, device=target.device)[:, None]
    return torch.stack([(is_member & (predicted == target)).sum(1), is_member.sum(1)], dim=1).float()


def compute_metric(terms: Tensor) -> float:
    """Return the mean ratio of the (numerator, denominator) rows whose denominator is positive."""
    counted = terms[terms[:, 1] > 0]
    return float((counted[:, 0] / counted[:, 1]).mean()) if len(counted) else 0.0
