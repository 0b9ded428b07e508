"""GPTQ and bias correction for one layer. Each is applied only if held-out patches gain from it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trtcalib.algorithms.bias_correction import compute_bias_correction, multiply_patches
from trtcalib.algorithms.gptq import quantize_weights_gptq
from trtcalib.quant_types import quantize_array
from trtcalib.quantization.parameters import QuantizedWeights, quantize_weights_rtn
from trtcalib.stats.input_patches import InputPatches
from trtcalib.tensors import Array


@dataclass(frozen=True, eq=False)
class LayerInput:
    """Sampled inputs of the original layer, and how the equalized model quantizes them."""

    patches: InputPatches
    gain: Array
    offset: Array
    scale: float

    def equalize(self, patches: Array) -> Array:
        """Apply the gain and the offset to [row, channel, kernel position], in place."""
        if (self.gain != 1).any():
            patches *= self.gain.reshape(-1, 1).astype(np.float32)
        if self.offset.any():
            patches += self.offset.reshape(-1, 1).astype(np.float32)
        return patches


def optimize_weights(matrix: Array, scale: Array, layer_input: LayerInput) -> QuantizedWeights:
    """Return the INT8 form of `matrix` with the least output error on the held-out patches."""
    input_scale = np.float32(layer_input.scale)
    fitting_rows, mean_patch = _quantize_fitting_rows(layer_input)
    quantized_mean_patch = fitting_rows.mean(0, np.float32) * input_scale
    group_count, output_count = matrix.shape[:2]
    steps = matrix.reshape(group_count, output_count, -1) / scale.reshape(group_count, -1, 1)
    grouped_rows = fitting_rows.reshape(len(fitting_rows), group_count, -1).transpose(1, 0, 2)
    compensated = quantize_weights_gptq(steps, grouped_rows).reshape(matrix.shape)

    held_out = layer_input.equalize(layer_input.patches.get_rows(validation=True))
    expected = multiply_patches(matrix, held_out)
    held_out = quantize_array(held_out, input_scale, out=held_out) * input_scale
    candidates = []
    for weights in (quantize_weights_rtn(matrix, scale), QuantizedWeights(compensated, scale)):
        dequantized = weights.dequantize()
        residual = expected - multiply_patches(dequantized, held_out)
        correction = compute_bias_correction(matrix, mean_patch, dequantized, quantized_mean_patch)
        candidates.append((_compute_mean_square(residual), weights))
        corrected = replace(weights, bias_correction=correction)
        candidates.append((_compute_mean_square(residual - correction), corrected))
    error, best = min(candidates, key=lambda candidate: candidate[0])
    return replace(best, relative_error=error / (float(expected.var(0).mean()) or math.inf))


def _quantize_fitting_rows(layer_input: LayerInput) -> tuple[Array, Array]:
    """Return the fitting patches as int8, which bounds their memory, and their float mean."""
    sums, blocks = [], []
    for block in map(layer_input.equalize, layer_input.patches.iterate_blocks(validation=False)):
        sums.append(block.sum(0))
        blocks.append(quantize_array(block, layer_input.scale, out=block).astype(np.int8))
    rows = np.concatenate(blocks)
    return rows, np.sum(sums, 0) / np.float32(len(rows))


def _compute_mean_square(residual: Array) -> float:
    """Return the mean square; infinity if it overflows, so that such a candidate loses."""
    mean_square = float(np.einsum("ij,ij", residual, residual, dtype=np.float64) / residual.size)
    return mean_square if math.isfinite(mean_square) else math.inf
