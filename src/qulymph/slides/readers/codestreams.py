"""Checks of JPEG and JPEG 2000 data that the decoders of tifffile and Pillow do not make."""

import re
from contextlib import suppress

import simplejpeg

from qulymph.errors import is_out_of_memory

_DATA_LOSS_WARNING = re.compile("premature end|bad (huffman|arithmetic) code|found marker", re.I)
_JPEG2000_SIGNATURE = b"\xff\x4f\xff\x51"
_CODING_STYLE_MARKER = b"\xff\x52"


def require_intact_jpeg(data: bytes, allow_extraneous_bytes: bool = False) -> None:
    """Raise ValueError where libjpeg would only warn, and fill the rest of the image with grey.

    Extraneous bytes indicate corruption in a tile, as for OpenSlide, but cameras write them.
    """
    try:
        is_cmyk = simplejpeg.decode_jpeg_header(data, strict=False)[2] in ("CMYK", "YCCK")
        # The smallest output still decodes every coefficient.
        simplejpeg.decode_jpeg(data, "CMYK" if is_cmyk else "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        # Any other error is left to the main decoder, which supports more layouts.
        is_extraneous = "extraneous bytes" in str(error) and not allow_extraneous_bytes
        if is_extraneous or _DATA_LOSS_WARNING.search(str(error)) or is_out_of_memory(error):
            raise


def has_subsampled_chroma(jpeg: bytes) -> bool:
    """Return whether the sampling factors in the header of `jpeg` differ from 4:4:4."""
    with suppress(ValueError):  # Raised for sampling factors that have no common name.
        return bool(simplejpeg.decode_jpeg_header(jpeg, strict=False)[3] != "444")
    return True


def is_untransformed_jpeg2000(data: bytes) -> bool:
    """Return whether the decoder returns the components of `data` as stored, not as RGB.

    It converts a JP2 container, subsampled chroma and a multiple component transform.
    """
    if not data.startswith(_JPEG2000_SIGNATURE):
        return False
    # The SIZ segment ends with each component's depth, x sampling and y sampling.
    if {*data[43:51:3], *data[44:51:3]} != {1}:
        return False
    offset = 2
    while offset < len(data) and data[offset : offset + 2] != _CODING_STYLE_MARKER:
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    # This byte of the COD segment enables the multiple component transform.
    return data[offset + 8 : offset + 9] == b"\0"
