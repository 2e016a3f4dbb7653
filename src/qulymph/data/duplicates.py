"""Detection of duplicate images, including mirrored, rotated, cropped or recoloured ones."""

from collections import Counter

import cv2
import numpy as np
from numpy.typing import NDArray

THUMBNAIL_PX = 256
_MAX_KEYPOINTS = 80
_NEIGHBOUR_COUNT = 4
_MAX_CANDIDATES = 8
_MIN_VOTES = 6
_MIN_INLIERS = 10
_MAX_EMPTY_ROUNDS = 2

type Keypoints = NDArray[np.float32]
"""(N, 130): x and y in thumbnail pixels, then the SIFT descriptor."""


def detect_keypoints(rgb: NDArray[np.uint8]) -> dict[str, Keypoints]:
    """Return the keypoints of an (H, W, 3) thumbnail ("plain") and its reflection ("mirrored")."""
    # Equalisation keeps only the rank of each brightness, which survives any recolouring.
    grey = cv2.equalizeHist(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))
    keypoints = {}
    for orientation, image in ("plain", grey), ("mirrored", cv2.flip(grey, 1)):
        sift = cv2.SIFT.create()
        # The coarsest keypoints are those that survive resizing and compression.
        ranked = sorted(sift.detect(image), key=lambda point: -point.size * point.response)
        points, descriptors = sift.compute(image, ranked[:_MAX_KEYPOINTS])
        rows = [np.r_[point.pt, descriptors[index]] for index, point in enumerate(points)]
        keypoints[orientation] = np.array(rows, np.float32).reshape(-1, 130)
    return keypoints


def _is_same_tissue(query: Keypoints, reference: Keypoints) -> bool:
    """Return whether enough matching keypoints agree on one affine transform."""
    matches = cv2.BFMatcher(crossCheck=True).match(query[:, 2:], reference[:, 2:])
    point_pairs = np.array(
        [[*query[match.queryIdx, :2], *reference[match.trainIdx, :2]] for match in matches]
    )
    _, unique_indices = np.unique(point_pairs[:, 2:].round(), axis=0, return_index=True)
    point_pairs = point_pairs[unique_indices]
    if len(point_pairs) < _MIN_INLIERS:
        return False
    _, inlier_mask = cv2.estimateAffine2D(point_pairs[:, :2].copy(), point_pairs[:, 2:].copy())
    return bool(inlier_mask.sum() >= _MIN_INLIERS)


def _search_pairs(images: list[dict[str, Keypoints]]) -> list[tuple[int, int]]:
    """Return duplicate pairs, comparing only images that share several nearest descriptors."""
    descriptors = np.concatenate([image["plain"][:, 2:] for image in images])
    if len(descriptors) < _NEIGHBOUR_COUNT:
        return []
    descriptor_images = np.arange(len(images)).repeat([len(image["plain"]) for image in images])
    cv2.setRNGSeed(0)
    kd_forest = cv2.flann.Index(descriptors, {"algorithm": 1, "trees": 4})
    pairs = set()
    for index, image in enumerate(images):
        for keypoints in filter(len, image.values()):
            neighbours, _ = kd_forest.knnSearch(
                keypoints[:, 2:].copy(), _NEIGHBOUR_COUNT, params={"checks": 64}
            )
            neighbour_images = descriptor_images[neighbours.astype(int)].tolist()
            votes = Counter(candidate for row in neighbour_images for candidate in set(row))
            for candidate, vote_count in votes.most_common(_MAX_CANDIDATES):
                pair = min(index, candidate), max(index, candidate)
                if candidate == index or vote_count < _MIN_VOTES or pair in pairs:
                    continue
                if _is_same_tissue(keypoints, images[candidate]["plain"]):
                    pairs.add(pair)
    return sorted(pairs)


def label_connected_components(node_count: int, edges: list[tuple[int, int]]) -> NDArray[np.int64]:
    """Return the (node_count,) component index of each node in an undirected graph."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    coordinates = np.array(edges, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), coordinates), (node_count, node_count))
    _, components = connected_components(graph, directed=False)
    return np.asarray(components, np.int64)


def find_duplicates(images: list[dict[str, Keypoints]]) -> list[tuple[int, int]]:
    """Return index pairs of `images`, each from `detect_keypoints`, that show the same tissue.

    An image's closest duplicates displace its others from the nearest neighbours, so the search is
    repeated on one random representative of each connected component.
    """
    pairs = _search_pairs(images)
    rng = np.random.default_rng(0)
    empty_round_count = 0
    while pairs and empty_round_count < _MAX_EMPTY_ROUNDS:
        order = rng.permutation(len(images))
        components = label_connected_components(len(images), pairs)
        _, first_indices = np.unique(components[order], return_index=True)
        representatives = order[first_indices].tolist()
        new_pairs = _search_pairs([images[index] for index in representatives])
        pairs += [(representatives[first], representatives[second]) for first, second in new_pairs]
        empty_round_count = 0 if new_pairs else empty_round_count + 1
    return pairs
