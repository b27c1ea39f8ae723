"""PNG and JPEG files, upright as a viewer shows them."""

import numpy as np

from onnxcshap.errors import InputError
from onnxcshap.inputs.formats.faults import library, reading
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.formats.stored import Contents, Key, Stored
from onnxcshap.plumbing.arrays import Array

_FORMATS = ("PNG", "JPEG")
_MODES = {"gray": "L", "rgb": "RGB", "bgr": "RGB"}
_PLAIN_MODES = {"1": "L", "P": "RGB", "CMYK": "RGB"}  # whose stored numbers are no intensities
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)


def open_picture(source: Source) -> Contents:
    pillow, operations = library("PIL.Image"), library("PIL.ImageOps")
    colour = source.choice("colour", list(_MODES))
    with (
        reading(source.path, pillow.DecompressionBombError),
        pillow.open(source.path, formats=_FORMATS) as image,
    ):
        is_deep = ";16" in str(image.tile[0][3])
        if is_deep and not (image.mode.startswith("I") and colour in (None, "gray")):
            raise InputError("16-bit pictures are read only if they are gray, and only as gray")
        plain = _PLAIN_MODES.get(image.mode, image.mode)
        mode = _MODES[colour] if colour and not is_deep else plain
        # Only in a JPEG can the orientation be found without decoding the pixels.
        turns = image.format != "PNG"
        is_sideways = turns and image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE
        size = image.size if is_sideways else image.size[::-1]
    shape = (*size, pillow.getmodebands(mode))

    def read(key: tuple[Key, ...]) -> Array:
        with pillow.open(source.path, formats=_FORMATS) as image:
            upright = operations.exif_transpose(image) if turns else image
            pixels = np.asarray(upright.convert(mode)).reshape(shape)
        return (pixels[..., ::-1] if colour == "bgr" else pixels)[key]

    stored = Stored(shape, False, read, "picture", 65535 if is_deep else 255, default_scale=None)
    return {"": lambda: stored}


def as_map(source: Source) -> Stored:
    """One number for each pixel: its place in the palette, or else its brightest colour."""
    stored, pillow = open_picture(source)[""](), library("PIL.Image")
    with pillow.open(source.path, formats=_FORMATS) as image:
        if image.mode == "P":
            return Stored.of(np.asarray(image))
    colours = stored.read(())[..., : 1 if stored.shape[2] < 3 else 3]  # without any alpha
    return Stored.of(colours.max(2))
