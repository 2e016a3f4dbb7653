"""Resolution of the identity under which a slide's corrections are stored.

A slide identity is a digest of the file, so it changes when metadata is edited. A fingerprint of
the pixels at a few corrected cells recognises the same image in another file or reader.
"""

import logging
from contextlib import suppress

import cv2
import numpy as np

from qulymph.errors import QulymphError
from qulymph.slides.slide import Slide
from qulymph.storage.cache import compute_identity, compute_slide_identity
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.migrations import list_legacy_slide_files
from qulymph.storage.schemas import Fingerprint

_ANCHOR_COUNT = 4
_WINDOW_PX = 96
_HASH_GRID_SIZE = 24
_MIN_CONTRAST = 2.0
"""A window whose grey levels have a smaller standard deviation is background."""
_MAX_BIT_ERROR_RATE = 0.1
"""Two decoders of one image differ in about 1% of the bits; two images in about half."""
_MAX_BIT_ERRORS = _MAX_BIT_ERROR_RATE * _HASH_GRID_SIZE**2

logger = logging.getLogger(__name__)


def _compute_window_hash(slide: Slide, x: float, y: float) -> int | None:
    """Return one bit per block around pixel (x, y): whether it is brighter than the median.

    Returns None for background, which identifies no image.
    """
    unscaled_slide = Slide(slide.path, slide.reader, slide.frame, (1.0, 1.0))
    left = round(x) - _WINDOW_PX // 2
    top = round(y) - _WINDOW_PX // 2
    rgb = unscaled_slide.read_region(left, top, _WINDOW_PX, _WINDOW_PX, 1.0)
    green = rgb[..., 1].astype(np.float32)
    blocks = cv2.resize(green, (_HASH_GRID_SIZE, _HASH_GRID_SIZE), interpolation=cv2.INTER_AREA)
    if blocks.std() < _MIN_CONTRAST:
        return None
    return int.from_bytes(np.packbits(blocks > np.median(blocks)).tobytes())


def _matches_fingerprint(slide: Slide, fingerprint: Fingerprint) -> bool:
    if (fingerprint.width, fingerprint.height) != (slide.frame.width, slide.frame.height):
        return False
    for x, y, expected_hash in fingerprint.anchors:
        actual_hash = _compute_window_hash(slide, x, y)
        if actual_hash is None:
            return False
        if (actual_hash ^ int(expected_hash, 16)).bit_count() > _MAX_BIT_ERRORS:
            return False
    return bool(fingerprint.anchors)


def record_fingerprint(store: CorrectionStore, slide: Slide) -> None:
    """Store the fingerprint of `slide`, if it has corrections but no fingerprint."""
    identity = store.resolve_alias(compute_slide_identity(slide))
    corrections = store.list_all(identity)
    if not corrections or identity in map(store.resolve_alias, store.fingerprints):
        return
    anchors = []
    for index in np.unique(np.linspace(0, len(corrections) - 1, _ANCHOR_COUNT).astype(int)):
        correction = corrections[index]
        window_hash = _compute_window_hash(slide, correction.x, correction.y)
        if window_hash is not None:
            anchors.append((correction.x, correction.y, f"{window_hash:x}"))
    if anchors:
        fingerprint = Fingerprint(slide.frame.width, slide.frame.height, anchors)
        with suppress(QulymphError):  # A read-only project can still be read.
            store.add_fingerprint(identity, fingerprint)


def _list_equivalent_identities(slide: Slide) -> list[tuple[str, tuple[float, float]]]:
    """Return each identity with the offset from its frame to the slide's, in pixels."""
    identities = [
        (compute_identity(slide, view.frame, view.variant), view.offset_px)
        for view in slide.equivalent_views
    ]
    if legacy_files := list_legacy_slide_files(slide.path):
        legacy_identity = compute_identity(slide, slide.frame, slide.reader.variant, legacy_files)
        identities.append((legacy_identity, (0, 0)))
    return identities


def resolve_slide_identity(store: CorrectionStore, slide: Slide) -> str:
    """Return the identity of `slide` in `store`, after linking its image's other identities."""
    identity = compute_slide_identity(slide)
    if not store.list_all():
        return identity
    for other_identity, offset_px in _list_equivalent_identities(slide):
        if any(offset_px):
            store.move(other_identity, identity, offset_px)
        elif store.list_all(other_identity):
            store.add_alias(identity, other_identity)
    for other_identity, fingerprint in list(store.fingerprints.items()):
        is_linked = store.resolve_alias(other_identity) == store.resolve_alias(identity)
        if not is_linked and _matches_fingerprint(slide, fingerprint):
            store.add_alias(identity, other_identity)
    record_fingerprint(store, slide)
    return store.resolve_alias(identity)


def warn_of_unmatched_corrections(store: CorrectionStore, identity: str, slide_name: str) -> None:
    """Log a warning if a slide has no corrections while another image of its name has some."""
    active = [*store.list_active(), *store.list_active_areas()]
    unmatched_count = sum(correction.slide_name == slide_name for correction in active)
    if unmatched_count and not store.list_all(identity):
        logger.warning(
            "%d corrections were made on another image named %s, and do not apply to this one. "
            "If the file was replaced, analyse the original once, and then this file again.",
            unmatched_count,
            slide_name,
        )
