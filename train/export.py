"""Exporting a trained network as an ONNX file with a manifest entry."""

import copy
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from covidapp.core.arrays import FloatArray
from covidapp.core.files import compute_sha256
from covidapp.errors import WeightsError
from covidapp.models.manifest import MANIFEST_FILE_NAME, Manifest, ModelEntry, ModelSpec, ModelType, TrainingMetadata
from train.quantize import quantize_model

ABSOLUTE_TOLERANCE = 2e-3
# Additional tolerances, relative to the largest output.
FP16_TOLERANCE, INT8_TOLERANCE = 0.03, 0.25
MIN_FP16_BYTES = 4e6


def export_model(
    network: nn.Module,
    spec: ModelSpec,
    image: FloatArray,
    weights_directory: Path,
    metadata: TrainingMetadata,
    *,
    calibration_images: Sequence[FloatArray] = (),
) -> None:
    """Write the model into `weights_directory`. With `calibration_images`, it is quantized to 8 bits.

    Raises
    ------
    WeightsError
        If the ONNX model's outputs for `image` differ from torch's. Nothing is written then.
    """
    network = copy.deepcopy(network).cpu().to(memory_format=torch.contiguous_format).eval()
    batch = torch.from_numpy(np.ascontiguousarray(image[None]))
    buffer = io.BytesIO()
    dynamic_axes = {"image": {2: "rows", 3: "columns"}} if spec.model_type is ModelType.TWO_PATH else None
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter writes no source paths into the file, and is several times faster.
        torch.onnx.export(
            network,
            (batch,),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            dynamic_axes=dynamic_axes,
            dynamo=False,
            opset_version=17,
        )
    with torch.no_grad():
        expected = [output.numpy() for output in network(batch)]
    largest_output = max(float(np.abs(output).max()) for output in expected)

    def verify_model(model: bytes, relative_tolerance: float) -> float:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        outputs = session.run(None, {"image": batch.numpy()})
        difference = float(np.max([np.abs(a - b).max() for a, b in zip(outputs, expected, strict=True)]))
        if not difference < ABSOLUTE_TOLERANCE + relative_tolerance * largest_output:
            raise WeightsError(
                f"The ONNX model {spec.key} differs from torch by {difference:.2g}, and was not written."
            )
        return difference

    model = buffer.getvalue()
    difference = verify_model(model, 0)
    if calibration_images:
        model = quantize_model(model, calibration_images)
        difference = verify_model(model, INT8_TOLERANCE)
    elif len(model) > MIN_FP16_BYTES:
        model = convert_weights_to_fp16(model)
        difference = verify_model(model, FP16_TOLERANCE)
    weights_directory.mkdir(parents=True, exist_ok=True)
    manifest_path, model_path = weights_directory / MANIFEST_FILE_NAME, weights_directory / spec.file_name
    manifest = Manifest.load(manifest_path) if manifest_path.exists() else Manifest()
    model_path.write_bytes(model)
    manifest.models[spec.key] = ModelEntry(
        spec, compute_sha256(model_path), replace(metadata, onnx_difference=difference)
    )
    # Metrics of the previous model do not apply to this one.
    manifest.evaluation_results = manifest.evaluation_results.select_experiments()
    manifest.save(manifest_path)


def convert_weights_to_fp16(model: bytes) -> bytes:
    """Store the weights in 16 bits. ONNX Runtime converts them back once, on loading, and computes in 32."""
    proto = onnx.load_from_string(model)
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            name, fp16_name = tensor.name, f"{tensor.name}.half"
            values = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, fp16_name))
            proto.graph.node.insert(0, onnx.helper.make_node("Cast", [fp16_name], [name], to=onnx.TensorProto.FLOAT))
    return bytes(proto.SerializeToString())
