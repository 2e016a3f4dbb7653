from itertools import product

import numpy as np
from evaluation_factories import render_lesion
from PIL import Image

from qulymph.data.duplicates import detect_keypoints, find_duplicates, label_connected_components
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES


def test_many_transformed_duplicates_of_an_image_form_one_group():
    keypoints = []
    for seed, diagnosis in enumerate(SYNTHETIC_CLASSES[1:3]):
        image = Image.fromarray(render_lesion(diagnosis, seed)).resize((256, 256))
        for angle, gamma in product((0, 10, 20, 90), (0.6, 0.8, 1, 1.2, 1.5)):
            rotated = np.asarray(image.rotate(angle, Image.Resampling.BICUBIC))[30:-30, 30:-30]
            keypoints.append(detect_keypoints((255 * (rotated / 255) ** gamma).astype(np.uint8)))
    groups = label_connected_components(40, find_duplicates(keypoints))
    assert groups.tolist() == [0] * 20 + [1] * 20
