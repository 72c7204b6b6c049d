"""The base class of the ONNX models."""

from pathlib import Path

import numpy as np
import onnxruntime

from covidapp.core.arrays import FloatArray
from covidapp.core.temporary import create_ascii_symlink
from covidapp.models.manifest import ModelEntry

# Scans of up to this many slices get test-time augmentation (TTA): a horizontal flip and a refinement pass.
MAX_TTA_SLICES = 4


class Network:
    """An ONNX Runtime session, with the manifest entry that describes its inputs and outputs."""

    def __init__(self, entry: ModelEntry, path: Path) -> None:
        self.entry = entry
        self.spec = entry.spec
        self.preprocessing = entry.spec.preprocessing
        # ORT_DISABLE_TELEMETRY has no effect if the host program imported ONNX Runtime before covidapp.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # One thread per slice is faster than intra-op parallelism for networks this small.
        options.intra_op_num_threads = 1
        preferred_providers = ("CUDAExecutionProvider", "CPUExecutionProvider")
        providers = [name for name in preferred_providers if name in onnxruntime.get_available_providers()]
        # An arena would retain each network's working memory between calls.
        options.enable_cpu_mem_arena = False
        with create_ascii_symlink(path) as name:
            self._session = onnxruntime.InferenceSession(name, options, providers=providers)

    def run_inference(self, image: FloatArray) -> list[FloatArray]:
        """Return all outputs for one image of (rows, columns) or (channels, rows, columns), without the batch axis."""
        batch = np.ascontiguousarray(image.reshape(1, -1, *image.shape[-2:]), dtype=np.float32)
        return [output[0] for output in self._session.run(None, {"image": batch})]

    def predict_primary_output(self, image: FloatArray, *, flip_tta: bool) -> FloatArray:
        """Return the first output. With `flip_tta`, average it with the output for the horizontally flipped image."""
        output = self.run_inference(image)[0]
        if not flip_tta:
            return output
        flipped_output = self.run_inference(image[..., ::-1])[0]
        is_spatial = flipped_output.ndim > 1
        return (output + (flipped_output[..., ::-1] if is_spatial else flipped_output)) / 2
