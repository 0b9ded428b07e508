"""GPTQ in its LDL form: each weight's rounding error is compensated by those not yet rounded."""

import numpy as np
from numba import float32

from trtcalib.jit import jit_compile
from trtcalib.quant_types import INT8_QMAX
from trtcalib.tensors import Array

_MAX_COLUMN_COUNT = 576
"""Wider layers are compensated in parts. Twice the width doubles the time for 0.4% less error."""
_DAMPING = 0.05
_BLOCK_SIZE = 128


def quantize_weights_gptq(steps: Array, rows: Array) -> Array:
    """Round weights so that the layer's output changes least.

    The mean error is left to bias correction. Each output channel's largest weight is rounded to
    nearest, so that TensorRT derives the same scale from the result.

    Args:
        steps: The weights in units of their scale, as [group, output channel, column].
        rows: Sampled inputs, as [group, row, column].
    """
    quantized = np.empty(steps.shape, np.int8)
    peak_columns = np.abs(steps).argmax(2)
    column_count = steps.shape[2]
    for columns in np.array_split(np.arange(column_count), -(-column_count // _MAX_COLUMN_COUNT)):
        ranking, feedback = _factorize_hessian(rows[:, :, columns[0] : columns[-1] + 1])
        order = columns[ranking]
        ranks = np.full(column_count, -1)
        ranks[order] = np.arange(len(order))
        ordered = np.ascontiguousarray(steps.take(order, axis=2).transpose(0, 2, 1))
        quantized[:, :, order] = _round_columns(ordered, feedback, ranks[peak_columns]).transpose(
            0, 2, 1
        )
    return quantized


def _factorize_hessian(rows: Array) -> tuple[Array, Array]:
    """Return the order of the columns, and the feedback [group, later column, earlier column]."""
    centered = rows.astype(np.float32, order="C")
    centered -= centered.mean(1, keepdims=True)
    covariance = centered.transpose(0, 2, 1) @ centered
    # The columns with the most energy go first, while the most freedom is left to correct them.
    order = np.argsort(-np.einsum("gii->i", covariance), kind="stable")
    covariance = covariance.take(order[::-1], axis=1).take(order[::-1], axis=2)
    indices = np.arange(len(order))
    diagonal = covariance[:, indices, indices]
    undersampling = np.sqrt(len(indices) / rows.shape[1])
    damping = _DAMPING * undersampling * (diagonal.mean(1, keepdims=True) + diagonal)
    covariance[:, indices, indices] += damping + 1e-20
    lower = np.linalg.cholesky(covariance)
    lower /= lower[:, indices, indices][:, None, :]
    return order, np.ascontiguousarray(lower[:, ::-1, ::-1].transpose(0, 2, 1))


def _round_columns(steps: Array, feedback: Array, peak_ranks: Array) -> Array:
    errors = np.empty_like(steps)
    for start in range(0, steps.shape[1], _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        targets = steps[:, block] + feedback[:, block, :start] @ errors[:, :start]
        _round_block(targets, steps, feedback, peak_ranks, start, errors)
    return np.asarray(np.rint(steps - errors))


@jit_compile("contract")
def _round_block(
    targets: Array, steps: Array, feedback: Array, peak_ranks: Array, start: int, errors: Array
) -> None:
    for group in range(targets.shape[0]):
        for i in range(targets.shape[1]):
            original, error, target = (
                steps[group, start + i],
                errors[group, start + i],
                targets[group, i],
            )
            for row in range(original.size):
                value = np.rint(
                    original[row] if peak_ranks[group, row] == start + i else target[row]
                )
                error[row] = original[row] - min(
                    max(value, float32(-INT8_QMAX)), float32(INT8_QMAX)
                )
            for j in range(i + 1, targets.shape[1]):
                coefficient, later = feedback[group, start + j, start + i], targets[group, j]
                for row in range(original.size):
                    later[row] += coefficient * error[row]
