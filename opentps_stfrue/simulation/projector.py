"""Cone-beam projection and filtered back-projection on a circular orbit.

The rays are those of a cone beam after rebinning each fan to parallel rays (the wedge geometry of Grass, Köhler and
Proksa, 2000). Seen along z, the rays of a view are parallel, and each is tilted so that it passes through the source.
A view is the projection at one angle, a bin is a detector column, and a row is a detector row.
"""

import numpy as np
from scipy import fft

from opentps_stfrue.runtime.jit import jit_compile

_MAGNIFICATION_COUNT = 17
"""Each column of voxels is resampled along z at this many magnifications, and each view takes the nearest."""


class Projector:
    """Converts between volumes, which are [z, y, x], and sinograms, which are [view, bin, row].

    Attributes:
        bin_mm: The width of a bin.
        bin_positions_mm: The signed distance of each bin's centre from the axis of rotation.
    """

    def __init__(
        self, positions_mm: tuple[np.ndarray, ...], angles: np.ndarray, source_distance_mm: float = np.inf
    ) -> None:
        """Set up the geometry. The volume is taken to repeat its first and its last slice.

        Args:
            positions_mm: The z, y and x of the voxel centres, measured from the centre of the source's orbit.
            angles: The angle of each view, in radians.
            source_distance_mm: The radius of the orbit. If it is infinite, each row sees one slice.
        """
        z_mm, y_mm, x_mm = positions_mm
        row_spacing_mm = float(y_mm[1] - y_mm[0])
        column_spacing_mm = float(x_mm[1] - x_mm[0])
        self.bin_mm = max(row_spacing_mm, column_spacing_mm)
        self._pixel_area_mm2 = row_spacing_mm * column_spacing_mm
        self._shape = (len(z_mm), len(y_mm), len(x_mm))
        radius_mm = float(np.hypot(np.abs(y_mm).max(), np.abs(x_mm).max()))
        central_bin = int(radius_mm / self.bin_mm) + 2
        self.bin_positions_mm = np.arange(-central_bin, central_bin + 1, dtype="f4") * self.bin_mm
        self._pixels = (np.stack(np.meshgrid(y_mm, x_mm, indexing="ij"), -1).reshape(-1, 2) / self.bin_mm).astype("f4")
        self._directions = np.column_stack([np.sin(angles), np.cos(angles)]).astype("f4")

        is_tilted = len(z_mm) > 1 and np.isfinite(source_distance_mm)
        spread = min(radius_mm / source_distance_mm, 0.5) if is_tilted else 0.0
        magnifications = 1 + spread * np.linspace(-1, 1, _MAGNIFICATION_COUNT if is_tilted else 1)[:, None]
        slices = z_mm / (z_mm[1] - z_mm[0]) if is_tilted else np.arange(len(z_mm))
        required_rows = slices / magnifications - slices[0]
        rows = slices[0] + np.arange(np.floor(required_rows.min()), np.ceil(required_rows.max()) + 1)
        self._slices_to_rows = _create_cubic_weights(rows * magnifications - slices[0], len(slices))
        self._rows_to_slices = _create_cubic_weights(slices / magnifications - rows[0], len(rows))
        level_step = 2 * spread / (_MAGNIFICATION_COUNT - 1)
        self._levels_per_bin = self.bin_mm / source_distance_mm / level_step if is_tilted else 0.0

    def project(self, volume: np.ndarray) -> np.ndarray:
        """Return the sinogram of line integrals, in the unit of `volume` times mm."""
        columns = np.ascontiguousarray(volume.reshape(len(volume), -1).T, "f4")
        level_count, row_count, _ = self._slices_to_rows.shape
        sinogram = np.zeros((len(self._directions), len(self.bin_positions_mm), row_count), "f4")
        for pixels in _split_pixels(np.flatnonzero(columns.any(axis=1))):
            magnified = columns[pixels] @ self._slices_to_rows.reshape(level_count * row_count, -1).T
            self._transfer(pixels, magnified.reshape(-1, level_count, row_count), sinogram, is_forward=True)
        return sinogram * (self._pixel_area_mm2 / self.bin_mm)

    def reconstruct(self, sinogram: np.ndarray) -> np.ndarray:
        """Invert `project` with the band-limited (Ram-Lak) ramp filter, sampled in space so that it adds no offset.

        The views must cover 180° or 360° evenly.
        """
        view_count, bin_count, row_count = sinogram.shape
        fft_size = fft.next_fast_len(2 * bin_count, real=True)
        lags = np.minimum(np.arange(fft_size), fft_size - np.arange(fft_size))
        kernel = np.where(lags == 0, 0.25, -(lags % 2) / (np.pi * lags.clip(1)) ** 2)
        ramp = (fft.rfft(kernel).real * np.pi / (view_count * self.bin_mm)).astype("f4")
        filtered = fft.irfft(fft.rfft(sinogram, fft_size, axis=1) * ramp[:, None], fft_size, axis=1)[:, :bin_count]
        filtered = np.ascontiguousarray(filtered, "f4")
        weights = self._rows_to_slices.transpose(0, 2, 1).reshape(-1, self._shape[0])
        columns = np.empty((len(self._pixels), self._shape[0]), "f4")
        for pixels in _split_pixels(np.arange(len(self._pixels))):
            magnified = np.zeros((len(pixels), len(self._rows_to_slices), row_count), "f4")
            self._transfer(pixels, magnified, filtered, is_forward=False)
            columns[pixels] = magnified.reshape(len(pixels), -1) @ weights
        return columns.T.reshape(self._shape)

    def _transfer(self, pixels: np.ndarray, magnified: np.ndarray, sinogram: np.ndarray, is_forward: bool) -> None:
        _transfer_columns(self._pixels[pixels], self._directions, self._levels_per_bin, magnified, sinogram, is_forward)


def _split_pixels(pixels: np.ndarray) -> list[np.ndarray]:
    """Split the pixel indices into chunks whose magnified columns fit in the processor's cache."""
    return [pixels[start : start + 256] for start in range(0, len(pixels), 256)]


def _create_cubic_weights(positions: np.ndarray, length: int) -> np.ndarray:
    """Return the Catmull-Rom weights [..., `length`] that interpolate at `positions`, repeating the end values."""
    distances = np.abs(positions.clip(0, length - 1)[..., None] - np.arange(-1, length + 1))
    inner_weights = (1.5 * distances - 2.5) * distances**2 + 1
    outer_weights = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    weights = np.select([distances < 1, distances < 2], [inner_weights, outer_weights])
    weights[..., 1] += weights[..., 0]
    weights[..., -2] += weights[..., -1]
    return weights[..., 1:-1].astype("f4")


@jit_compile
def _transfer_columns(
    pixels: np.ndarray,
    directions: np.ndarray,
    levels_per_bin: float,
    columns: np.ndarray,
    sinogram: np.ndarray,
    is_forward: bool,
) -> None:
    """Add `columns` [pixel, magnification, row] to the two nearest bins of each view of `sinogram`, or the reverse."""
    _, level_count, row_count = columns.shape
    central_bin = sinogram.shape[1] // 2
    for view in range(len(directions)):
        sin, cos = directions[view]
        for pixel in range(len(pixels)):
            y, x = pixels[pixel]
            position = y * sin + x * cos + central_bin
            left_bin = int(position)
            right_weight = np.float32(position - left_bin)
            left_weight = np.float32(1) - right_weight
            level = min(max(int((y * cos - x * sin) * levels_per_bin + level_count / 2), 0), level_count - 1)
            column = columns[pixel, level]
            left = sinogram[view, left_bin]
            right = sinogram[view, left_bin + 1]
            if is_forward:
                for row in range(row_count):
                    left[row] += left_weight * column[row]
                for row in range(row_count):
                    right[row] += right_weight * column[row]
            else:
                for row in range(row_count):
                    column[row] += left_weight * left[row] + right_weight * right[row]
