"""The similarity of two thumbnails: the correlation of their detail, once one is scaled and shifted onto the other."""

import numpy as np

THUMBNAIL_SIZE = 32
_PIXELS = np.arange(THUMBNAIL_SIZE, dtype=np.float32) - (THUMBNAIL_SIZE - 1) / 2  # centers, from the image's center
_GRID = _PIXELS[2:-2]  # the compared positions
_BLUR_SCHEDULE = (2.5, 2.5, 1.5, 1.5, 1.0, 1.0)  # the Gaussian's sigma in each Gauss-Newton step, in pixels
_MIN_COARSE_CORRELATION = 0.8  # pairs below it after the coarse steps are not refined
_DETAIL_SIGMAS = (0.8, 2.0)
_MAX_LOG_SCALE, _MAX_SHIFT = 0.15, 2.5  # of each image, so the relative scale is within 0.74 to 1.35
_NOISE_VARIANCE = 0.05  # in gray levels squared; keeps the correlation of flat images near 0


def compute_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares pairs of gray thumbnails. Brightness, contrast, and a small change of scale or offset are ignored.

    Args:
        first: uint8 [N, THUMBNAIL_SIZE, THUMBNAIL_SIZE].
        second: The other image of each pair.

    Returns:
        [N] in [-1, 1]: the correlation of the band-passed images, or 0 for a pair that does not align.
    """
    images = np.stack([first, second]).astype(np.float32)
    images -= images.mean((2, 3), keepdims=True)
    warps = np.zeros((len(first), 2, 2), np.float32)  # [pair, axis, (log scale, shift)]
    active, similarities = np.arange(len(first)), np.zeros(len(first))
    for step, sigma in enumerate(_BLUR_SCHEDULE):
        warps, correlations = _refine_warps(images, warps, sigma)
        if step == 2:
            is_kept = correlations >= _MIN_COARSE_CORRELATION
            images, warps, active = images[:, is_kept], warps[is_kept], active[is_kept]
    fine, coarse = (_sample_images(images, warps, sigma) for sigma in _DETAIL_SIGMAS)
    detail, _ = _standardize(fine - coarse, _build_mask(warps))
    similarities[active] = (detail[0] * detail[1]).sum((1, 2))
    return similarities


def _compute_positions(warps: np.ndarray) -> np.ndarray:
    """Returns [2 images, N, 2 axes, grid]. The two images get opposite warps, so the result is symmetric."""
    signed = np.stack([warps, -warps])
    return _GRID * np.exp(signed[..., :1]) + signed[..., 1:]


def _sample_images(images: np.ndarray, warps: np.ndarray, sigma: float) -> np.ndarray:
    """Returns [2, N, grid, grid]: `images`, blurred with a Gaussian, at the warped grid."""
    widths = sigma * np.exp(np.stack([warps, -warps])[..., :1, None])
    exponents = -0.5 * np.square((_compute_positions(warps)[..., None] - _PIXELS) / widths)
    weights = np.exp(np.maximum(exponents, -20))  # subnormal weights would be slow
    weights /= weights.sum(-1, keepdims=True)
    return weights[:, :, 0] @ images @ weights[:, :, 1].swapaxes(-1, -2)


def _build_mask(warps: np.ndarray) -> np.ndarray:
    """Returns [N, grid, grid], 1 where the warped grid is inside both images."""
    is_inside = (np.abs(_compute_positions(warps)) <= _PIXELS[-2]).all(0)
    return (is_inside[:, 0, :, None] & is_inside[:, 1, None, :]).astype(np.float32)


def _standardize(samples: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `samples` with zero mean and unit norm inside `mask` and 0 outside it, and the divisors."""
    count = mask.sum((-2, -1), keepdims=True)
    centered = (samples - (samples * mask).sum((-2, -1), keepdims=True) / count) * mask
    norms = np.sqrt(np.square(centered).sum((-2, -1), keepdims=True) + _NOISE_VARIANCE * count)
    return centered / norms, norms


def _refine_warps(images: np.ndarray, warps: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the warps after one Gauss-Newton step, and each pair's correlation before it."""
    samples, mask = _sample_images(images, warps, sigma), _build_mask(warps)
    standardized, norms = _standardize(samples, mask)
    row_gradient, column_gradient = np.gradient((samples / norms).sum(0), axis=(1, 2))
    derivatives = [row_gradient * _GRID[:, None], row_gradient, column_gradient * _GRID, column_gradient]
    jacobian, scales = _standardize(np.stack(derivatives, 1) * THUMBNAIL_SIZE**2, mask[:, None])
    jacobian = jacobian.reshape(len(warps), 4, len(_GRID) ** 2)
    residual = (standardized[1] - standardized[0]).reshape(len(warps), len(_GRID) ** 2, 1)
    steps = np.linalg.solve(jacobian @ jacobian.swapaxes(1, 2) + 0.01 * np.eye(4, dtype="f4"), jacobian @ residual)
    steps *= THUMBNAIL_SIZE**2 / scales[..., 0]
    limits = np.array([_MAX_LOG_SCALE, _MAX_SHIFT], np.float32)
    return np.clip(warps + steps.reshape(-1, 2, 2), -limits, limits), standardized.prod(0).sum((1, 2))
