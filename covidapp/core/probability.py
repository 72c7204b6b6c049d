"""Conversion of logits to probabilities. Importing SciPy's versions would slow the CLI's start-up by a third."""

import numpy as np

from covidapp.core.arrays import FloatArray


def softmax(logits: FloatArray) -> FloatArray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def sigmoid(logits: FloatArray) -> FloatArray:
    return 0.5 + 0.5 * np.tanh(logits / 2)
