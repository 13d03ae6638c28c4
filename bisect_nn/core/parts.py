"""Splits a tensor into parts, so that large values in one part do not set the scale for the errors of another.

A verdict judges one sample at a limit of 0.0001, and leaves small parts much room. Under a limit of 0.05 that room
would erase them, so a conversion to fewer bits is judged by parts that are learnt from all its samples.
"""

import math

import numpy as np

GAP = 6  # binades
# Judged by parts, a part that is 2**GAP times smaller than its tensor has this many times its own largest value as
# its scale. The least scale leaves room for approximations such as Sigmoid's, whose error is absolute.
PART_MARGIN, LEAST_PART_SCALE = 10, 0.01
# Fewer elements than these are small by chance too often. In a tiny tensor each element is a part all the same.
LEAST_SLICE, RUN_LENGTH, MOST_ELEMENTS_APART = 4, 16, 64
# A new part starts below a gap of this ratio, or this far below the top of the last.
PART_GAP, PART_SPAN = 4, 64
PROBABILITY_GAP = 16  # a rare class is no part of its own
LEAST_EVIDENCE = 8  # fewer values are all small by chance too often


def scales_in_one_sample(magnitudes: np.ndarray, whole: float) -> np.ndarray:
    """For each element, flattened: the scale of the smallest slice along an axis, or run of elements, that holds it."""
    flat, axes = magnitudes.reshape(-1), range(magnitudes.ndim)
    smallest = flat
    if flat.size > MOST_ELEMENTS_APART:
        runs = np.maximum.reduceat(flat, np.arange(0, flat.size - RUN_LENGTH + 1, RUN_LENGTH))
        local = np.repeat(np.append(runs, runs[-1]), RUN_LENGTH)[: flat.size].reshape(magnitudes.shape)
        for axis in (k for k in axes if LEAST_SLICE <= flat.size // magnitudes.shape[k] < flat.size):
            np.minimum(local, magnitudes.max(tuple(k for k in axes if k != axis), keepdims=True), out=local)
        smallest = local.reshape(-1)
    with np.errstate(over="ignore"):
        own = np.maximum(PART_MARGIN * smallest, min(whole, LEAST_PART_SCALE))
    return np.where(smallest <= whole / 2**GAP, own, np.maximum(flat, whole))


def scales_over_samples(peaks: np.ndarray, negatives: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each slice along one axis, the largest value of its part. The first part has the sample's own: infinity."""
    tops = [last := float(peaks.max())]
    least_signed = peaks.min(initial=math.inf, where=negatives > 0)
    for peak in np.sort(peaks[counts >= LEAST_EVIDENCE])[::-1].tolist():
        if tops[-1] <= 1 and tops[-1] < least_signed:
            is_apart = peak * PROBABILITY_GAP < last
        else:
            is_apart = peak * PART_GAP < last or peak * PART_SPAN < tops[-1]
        if is_apart:
            tops.append(peak)
        last = peak
    scales = np.array([*np.maximum(tops[:0:-1], min(tops[0], LEAST_PART_SCALE)), math.inf])
    return scales[np.searchsorted(tops[::-1], peaks)]
