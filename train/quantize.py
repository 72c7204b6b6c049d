"""Static 8-bit quantization, which makes wide convolutions up to three times as fast."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from covidapp.core.arrays import FloatArray


class _CalibrationImages(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images: Sequence[FloatArray]) -> None:
        self._feeds = ({"image": image[None]} for image in images)

    def get_next(self) -> dict[str, FloatArray] | None:
        return next(self._feeds, None)


def quantize_model(model: bytes, images: Sequence[FloatArray]) -> bytes:
    """`images` calibrate the activation ranges. The file keeps the exact weights, for fine-tuning."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        path.write_bytes(model)
        # The quantizer warns that the model is not preprocessed, but that step would rename the weights.
        logging.disable(logging.WARNING)
        try:
            quantize_static(
                path,
                path,
                _CalibrationImages(images),
                op_types_to_quantize=["Conv", "MaxPool", "Relu"],
                per_channel=True,
                # 7-bit weights: with 8, the accumulators can saturate on AVX2 without VNNI.
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                extra_options={"AddQDQPairToWeight": True, "QuantizeBias": False},
            )
        finally:
            logging.disable(logging.NOTSET)
        return path.read_bytes()
