"""Targets that preserve a student's coarse types and embeddings while its outlines are tuned."""

from dataclasses import replace

import torch
from torch.nn import functional as F

from qulymph.models.student import StudentNetwork
from qulymph.training.segmenter.samples import TYPES, Sample


@torch.no_grad()
def add_student_targets(sample: Sample, student: StudentNetwork) -> Sample:
    """Return `sample` with the embeddings of `student`, and its types where `sample` has none.

    A user's outlines have neither, so without these targets both outputs would drift.
    """
    height, width = sample.rgb.shape[:2]
    device = next(student.parameters()).device
    pixels = torch.tensor(sample.rgb, device=device).permute(2, 0, 1)[None].float()
    pixels = F.pad(pixels, (0, -width % 32, 0, -height % 32), "replicate")
    output = student(F.avg_pool2d(pixels, 2))  # From 0.25 to the student's 0.5 µm/px.
    types = F.interpolate(output.type_logits.softmax(1), scale_factor=8, mode="bilinear")
    embeddings = F.interpolate(output.embeddings, scale_factor=2, mode="bilinear")
    targets = sample.targets.copy()
    is_untyped = ~targets[..., TYPES].any(2)
    type_targets = types[0, :, :height, :width].permute(1, 2, 0).cpu().numpy()
    targets[is_untyped, TYPES] = type_targets[is_untyped]
    embeddings = embeddings[0, :, : (height + 3) // 4, : (width + 3) // 4].permute(1, 2, 0)
    return replace(sample, targets=targets, embeddings=embeddings.half().cpu().numpy())
