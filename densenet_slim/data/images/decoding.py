"""The image reader shared by conversion and classification. It does not import TensorFlow."""

import dataclasses
import importlib.util
import io
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from PIL import ExifTags, Image, ImageSequence, JpegImagePlugin, UnidentifiedImageError

from densenet_slim.data import identity
from densenet_slim.data.images import dicom, intensity
from densenet_slim.data.images.intensity import IntensityRange
from densenet_slim.utils.errors import UserError

_VERSION = 2  # Increment it when decoded pixels, their hashes or the records change.
_OPTIONAL_DECODERS = ("pillow_heif", "pydicom", "libjpeg", "openjpeg", "jpeg_ls")
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 1 << 30
BACKGROUND_COLOR = "white"  # Transparent pixels are composited onto it.

# An explicit list excludes decoders, such as EPS, that pass the file to an interpreter.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_IMAGE_EXTENSION = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|bmp|tiff?|gif|p[pgb]m|dcm|dicom|ima|hei[cf]|avif)\Z", re.I)
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_IGNORED_DIRECTORIES = ("__MACOSX", "@eaDir")
_JPEG_END = re.compile(b"\xff\xd9")
_JPEG_MARKER = re.compile(b"\xff[^\x00\xd0-\xd7\xff]")  # Not a stuffed byte, a restart or padding.
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_ORIENTATION_CHUNKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, RuntimeError, struct.error)
_JPEG_DCT_FRAMES = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)  # TensorFlow cannot decode the others, such as lossless JPEG.
_JPEG_TABLE_MARKERS = (0xC4, 0xC8, 0xCC)  # The markers from 0xC0 to 0xCF that start no frame.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclasses.dataclass(frozen=True, eq=False)
class DecodedImage:
    """An upright image before intensity scaling.

    Attributes:
        image: Pillow's pixels, which have the high byte of 16-bit color.
        samples: [height, width, 1 or 3] at full precision for an image of a high bit depth, else None.
        is_white_zero: Whether `samples` are inverted.
        scan: The content of a DICOM file. If it has `pixels`, they are `image`.
        is_array: Whether it was an array, and `image` is its `samples` in their own bit depth.
    """

    image: Image.Image
    samples: np.ndarray | None
    is_white_zero: bool = False
    scan: dicom.DicomImage | None = None
    is_array: bool = False

    @property
    def has_dicom_window(self) -> bool:
        """Whether the file has a VOI LUT or a window for `samples`."""
        return bool(self.scan and self.samples is not None and (self.scan.pixels is not None or self.scan.window_error))

    def convert_to_uint8(self, intensity_range: IntensityRange | None) -> np.ndarray:
        """Returns uint8 [height, width, 1 or 3]. `read_image` documents `intensity_range` and the errors."""
        if self.samples is not None and intensity_range is None:
            if self.scan and self.scan.window_error:
                raise UserError(self.scan.window_error)
            # The high bytes of 16-bit color are the picture, unless they are almost constant.
            is_color = not (self.scan or self.is_array or _is_high_bit_depth_gray(self.image))
            extent = intensity.measure_extent(self.samples) if is_color else None
            is_picture = is_color and not (extent and intensity.count_levels(extent, (0, 65535)) < intensity.MIN_LEVELS)
            intensity_range = None if is_picture or self.has_dicom_window else intensity.select_range(self.samples)
        return self._scale_samples(intensity_range)

    def _scale_samples(self, intensity_range: IntensityRange | None) -> np.ndarray:
        if self.samples is None or intensity_range is None:
            return _remove_alpha(self.image)
        pixels = intensity.scale_to_uint8(self.samples, intensity_range)
        if self.image.mode == "RGBA":
            colors = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
            return _remove_alpha(Image.fromarray(np.dstack([colors, np.asarray(self.image)[..., 3]])))
        return intensity.present_pixels(pixels, self.is_white_zero, self.scan.padding if self.scan else None)

    def has_hidden_content(self) -> bool:
        """Returns whether a DICOM window or palette, or the background of transparency, makes it almost constant."""
        if self.scan and self.scan.pixels is not None:
            return int(np.ptp(self.scan.pixels)) + 1 < intensity.MIN_LEVELS and bool(
                intensity.measure_extent(self.scan.stored)
            )
        if not self.image.has_transparency_data:
            return False
        return bool(
            int(np.ptp(_remove_alpha(self.image))) + 1
            < intensity.MIN_LEVELS
            <= int(np.ptp(np.asarray(self.image)[..., -1])) + 1
        )

    def compute_hash(self) -> int:
        """Returns the content hash, which is independent of the data set's intensity range.

        Runs store these hashes, so the result for a file must not change: it is that of the 8-bit picture in the
        samples' own bit depth, unless that picture is constant.
        """
        if self.samples is None:
            return identity.hash_pixels(_remove_alpha(self.image))
        samples = self.samples if not self.scan or self.scan.identity_samples is None else self.scan.identity_samples
        bit_depth_range = intensity.infer_range(samples)
        has_picture = self.scan.pixels is not None if self.scan else not _is_high_bit_depth_gray(self.image)
        if bit_depth_range == (0, 65535) and has_picture:
            pixels = _remove_alpha(self.image)
        else:
            pixels = (
                intensity.scale_to_uint8(samples, bit_depth_range)
                if self.scan
                else self._scale_samples(bit_depth_range)
            )
        is_lost = pixels.min() == pixels.max() and samples.min() < samples.max()
        return identity.hash_pixels(samples.astype(np.float64) if is_lost else pixels)


def read_image(
    source: str | bytes | Image.Image, name: str = "image", intensity_range: IntensityRange | None = None
) -> np.ndarray:
    """Decodes an image to upright uint8 [height, width, 1 or 3].

    Args:
        source: A path, encoded bytes, or a PIL image, which is not modified.
        name: The prefix of error messages, unless `source` is a path.
        intensity_range: The sample values of a high-bit-depth image that map to 0 and 255. With None,
            gray is scaled by the image's own `intensity.select_range`, and 16-bit color keeps its high byte. DICOM is
            then scaled by its own VOI LUT or window, if it has one.

    Raises:
        UserError: The image is missing, corrupt, too large or in an unsupported format.
    """
    return decode_image(source, name).convert_to_uint8(intensity_range)


def decode_image(source: str | bytes | Image.Image, name: str = "image") -> DecodedImage:
    """Decodes an image without scaling its intensity. Arguments and errors are those of `read_image`."""
    if isinstance(source, Image.Image) and intensity.has_16_bit_color(source) and (file := getattr(source, "fp", None)):
        file.seek(0)  # Pillow seeks before it decodes.
        source = file.read()
    data, name = (source, name) if isinstance(source, Image.Image) else _read_source(source, name)
    if isinstance(data, bytes) and dicom.is_dicom(data):
        scan = dicom.decode_dicom(data, name, MAX_PIXELS)
        pixels = np.zeros(scan.stored.shape, np.uint8) if scan.pixels is None else scan.pixels
        return DecodedImage(_make_image(pixels), scan.samples, scan.is_inverted, scan)
    with _open_image(data, name) as image:
        low_bytes = (
            intensity.open_low_bytes(data) if isinstance(data, bytes) and intensity.has_16_bit_color(image) else None
        )
        if isinstance(data, bytes) and (frame_count := _count_frames(image)) > 1:
            raise UserError(
                f"{name}: {image.format} file with {frame_count} pages or frames; save each as its own file"
            )
        image.load()  # Applies and removes a TIFF's orientation.
        transposition = _get_transposition(image)
        upright = image if transposition is None else image.transpose(transposition)
        if _is_high_bit_depth_gray(image):
            return DecodedImage(upright, np.asarray(upright)[..., None], _is_white_zero(image))
        if low_bytes is None:
            mode = "L" if _is_gray(image) else "RGB"
            mode += "A" if image.has_transparency_data else ""
            return DecodedImage(upright if upright.mode == mode else upright.convert(mode), None, False)
        low_bytes = low_bytes if transposition is None else low_bytes.transpose(transposition)
        low = np.atleast_3d(np.asarray(low_bytes))[..., :3]
        return DecodedImage(upright, np.asarray(upright, np.uint16)[..., : low.shape[2]] << 8 | low, False)


def wrap_array(samples: np.ndarray) -> DecodedImage:
    """Returns the image of numeric `samples` [height, width, 1 or 3]."""
    if samples.dtype == np.uint8:
        return DecodedImage(_make_image(samples), None)
    return DecodedImage(
        _make_image(intensity.scale_to_uint8(samples, intensity.infer_range(samples))), samples, is_array=True
    )


def read_canonical_bytes(
    path: str | bytes, name: str = "image", intensity_range: IntensityRange | None = None
) -> bytes:
    """Returns a JPEG or PNG that TensorFlow decodes to the pixels of `read_image(path, name, intensity_range)`.

    An upright 8-bit gray or RGB JPEG or PNG is returned unchanged, without decoding. Other images become PNG.
    """
    data, name = _read_source(path, name)
    return data if is_canonical(data, name) else encode_png(read_image(data, name, intensity_range))


def is_canonical(data: bytes, name: str) -> bool:
    """Returns whether TensorFlow decodes `data` as `read_image` does. Errors are those of `read_image`."""
    if dicom.is_dicom(data):
        return False
    with _open_image(data, name) as image:
        return _is_canonical(image, data)


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes uint8 [height, width, 1 or 3] as PNG at the fastest compression level."""
    buffer = io.BytesIO()
    _make_image(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def encode_array(samples: np.ndarray) -> tuple[str, bytes]:
    """Returns the suffix and the content of a lossless file of `samples` [height, width, 1 or 3].

    Raises UserError for color that is not uint8, which Pillow cannot write.
    """
    if samples.dtype == np.uint8:
        return ".png", encode_png(samples)
    if samples.shape[2] != 1:
        raise UserError(f"color images of dtype {samples.dtype} cannot be written as files; convert them to uint8")
    dtype = np.float32 if samples.dtype.kind == "f" else np.uint16 if samples.dtype == np.uint16 else np.int32
    _make_image(samples.astype(dtype)).save(buffer := io.BytesIO(), "TIFF")
    return ".tif", buffer.getvalue()


def read_image_shape(data: bytes, name: str) -> tuple[int, int, int]:
    """Returns height, width and channels (1 or 3) from the header of `data`. Errors are those of `read_image`."""
    with _open_image(data, name) as image:
        return image.height, image.width, 1 if _is_gray(image) else 3


def describe_decoders() -> list[object]:
    """Returns what decides which files are readable and to which pixels, for cache keys."""
    return [_VERSION, *(bool(importlib.util.find_spec(name)) for name in _OPTIONAL_DECODERS)]


def has_image_extension(name: str) -> bool:
    """Returns whether `name` ends with the extension of a supported format."""
    return _IMAGE_EXTENSION.search(name[-6:]) is not None


def remove_image_extension(name: str) -> str:
    """Returns `name` without the extension of a supported format."""
    return _IMAGE_EXTENSION.sub("", name)


def find_images(paths: Iterable[str], other_files: list[str] | None = None) -> list[str]:
    """Lists each file in `paths` and, sorted, the images under each directory, without repetition.

    The directories' remaining files are appended to `other_files`. Raises UserError if a path does not exist.
    """
    image_paths: list[str] = []
    for path in map(os.fspath, paths):
        if os.path.isdir(path):
            image_paths += sorted(_walk_images(path, frozenset(), [] if other_files is None else other_files))
        elif os.path.exists(path):
            image_paths.append(path)
        else:
            raise UserError(f"{path}: no such file or directory")
    return list(dict.fromkeys(image_paths))


def _walk_images(directory: str, ancestors: frozenset[str], other_files: list[str]) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symbolic link to an ancestor.
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _IGNORED_DIRECTORIES:
                continue
            if entry.is_dir():
                yield from _walk_images(entry.path, ancestors | {real_path}, other_files)
            elif has_image_extension(entry.name) or dicom.is_untyped_dicom_file(entry):
                yield entry.path
            else:
                other_files.append(entry.path)


def _read_source(source: str | bytes, name: str) -> tuple[bytes, str]:
    if isinstance(source, bytes):
        return source, name
    try:
        if os.path.getsize(source) > MAX_FILE_BYTES:
            raise UserError(f"{source}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB for one image")
        with open(source, "rb") as file:
            return file.read(), os.fspath(source)
    except OSError as error:
        raise UserError(f"{source}: {error.strerror}") from None


@contextmanager
def _open_image(data: bytes | Image.Image, name: str) -> Iterator[Image.Image]:
    """Opens `data`, and converts decoder errors in the block to UserError."""
    try:
        opened = _open_encoded(data, name) if isinstance(data, bytes) else nullcontext(data)
        with opened as image:
            if 0 in image.size:
                raise ValueError("it has no pixels")
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"{name}: larger than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{name}: not a readable JPEG, PNG, WebP, BMP, TIFF, GIF, PPM, AVIF, HEIC or DICOM image"
        ) from None
    except DECODER_ERRORS as error:
        raise UserError(f"{name}: corrupt image ({' '.join(str(error).split())})") from None


def _open_encoded(data: bytes, name: str) -> Image.Image:
    brands = data[8 : min(int.from_bytes(data[:4], "big"), 256)]
    if data[4:8] != b"ftyp" or data[8:12] not in _HEIF_BRANDS or b"avif" in brands:
        return Image.open(io.BytesIO(data), "r", FORMATS)
    try:
        from pillow_heif import HeifImageFile  # Registering the plug-in would change Image.open for the whole process.
    except ImportError:
        raise UserError(f"{name}: HEIC requires the extra: pip install 'densenet-slim[heic]'") from None
    return HeifImageFile(io.BytesIO(data))


def _count_frames(image: Image.Image) -> int:
    """A phone's additional views, and a TIFF's thumbnails and reduced resolutions, are not frames."""
    if image.format == "MPO" or not getattr(image, "is_animated", False) or image.format not in FORMATS:
        return 1
    sizes = [
        frame.size
        for frame in ImageSequence.Iterator(image)
        if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
    ]
    image.seek(0)
    return sum(width * height * 2 > image.width * image.height for width, height in sizes)


def _make_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _is_canonical(image: Image.Image, data: bytes) -> bool:
    """Returns whether TensorFlow, which ignores orientation and tolerates less corruption, decodes `data` equally."""
    if image.mode not in ("L", "RGB") or image.has_transparency_data:
        return False
    if image.format in ("JPEG", "MPO"):
        return _is_dct_jpeg(data) and _has_end_marker(data) and _get_transposition(image) is None
    if image.format != "PNG" or data[24] != 8 or not data.endswith(_PNG_END):  # Byte 24 is the bit depth.
        return False
    try:
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    except DECODER_ERRORS:
        return False
    # Reading a PNG's orientation can decode it, so this is limited to files with a metadata chunk.
    return not any(chunk in data for chunk in _PNG_ORIENTATION_CHUNKS) or _get_transposition(image) is None


def _has_end_marker(jpeg: bytes) -> bool:
    """Pillow stops at the last pixel of a single-scan JPEG, but TensorFlow requires the end marker to follow."""
    file = io.BytesIO(jpeg)
    header = JpegImagePlugin.JpegImageFile(file)  # Leaves the file at the start of the first scan.
    marker = (_JPEG_END if header.info.get("progressive") else _JPEG_MARKER).search(jpeg, file.tell())
    return marker is not None and marker[0] == _JPEG_END.pattern


def _is_dct_jpeg(jpeg: bytes) -> bool:
    offset = 2
    while 0 <= (offset := jpeg.find(b"\xff", offset)) <= len(jpeg) - 4:
        marker = jpeg[offset + 1]
        if marker >> 4 == 0xC and marker not in _JPEG_TABLE_MARKERS:
            return marker in _JPEG_DCT_FRAMES
        offset += 1 if marker in (0, 0xFF) else 2 + int.from_bytes(jpeg[offset + 2 : offset + 4], "big")
    return False


def _get_transposition(image: Image.Image) -> Image.Transpose | None:
    """Returns the operation that makes `image` upright. Unparsable EXIF data has no orientation, as in browsers."""
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except DECODER_ERRORS:
        return None


def _is_gray(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")


def _is_high_bit_depth_gray(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _remove_alpha(image: Image.Image) -> np.ndarray:
    """Composites an L, LA, RGB or RGBA image onto BACKGROUND_COLOR, and returns uint8 [height, width, 1 or 3]."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, BACKGROUND_COLOR)
        image = Image.alpha_composite(background, image.convert("RGBA")).convert(image.mode.removesuffix("A"))
    return np.atleast_3d(np.asarray(image))


def _is_white_zero(image: Image.Image) -> bool:
    """Returns whether a TIFF declares that 0 is white. Pillow applies that tag only up to 8 bits."""
    return image.format == "TIFF" and image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
