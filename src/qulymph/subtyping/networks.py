"""Construction of the untrained networks that a `ModelConfig` describes."""

from importlib import import_module

from torch import nn

from qulymph.features.bag import CELL_TYPES_INPUT, NODE_FEATURES_INPUT, REGION_FEATURES_INPUT
from qulymph.features.patches import SHAPE_FEATURE_COUNT
from qulymph.models.attention import (
    AttentionExpert,
    ImageExpert,
    build_abmil,
    build_multi_head_attention,
)
from qulymph.models.custom_fusion import CustomFusion
from qulymph.models.ensemble import EnsembleMember
from qulymph.models.experts import EXPERT_WIDTH, Expert, LinearExpert, build_image_projection
from qulymph.models.fusion_layers import WeightedSum
from qulymph.models.gin import Gin
from qulymph.subtyping.methods import ABMIL_EXPERT, GRAPH_EXPERT
from qulymph.subtyping.model_config import ModelConfig


def _build_graph_encoder(config: ModelConfig, expert_name: str) -> nn.Module:
    widths = config.input_widths
    if expert_name == GRAPH_EXPERT:
        shape_feature_count = 0 if config.paper_preset else SHAPE_FEATURE_COUNT
        return Gin(widths[CELL_TYPES_INPUT], shape_feature_count, EXPERT_WIDTH)
    from qulymph.models.hact import Hact  # torch-geometric takes seconds to import.

    cell_width = widths[NODE_FEATURES_INPUT] + 2  # The cell's x and y are appended.
    return Hact(cell_width, widths[REGION_FEATURES_INPUT], EXPERT_WIDTH)


def build_expert(config: ModelConfig, expert_name: str, class_count: int) -> nn.Module:
    """Return the untrained expert `expert_name`, which is one of `config.expert_names`."""
    widths = config.input_widths
    if config.spec.is_stacked:
        encoder = config.encoders[config.expert_names.index(expert_name)]
        backbone = encoder.build() if config.fine_tuned else None
        return LinearExpert(widths[expert_name], class_count, backbone)
    if specs := config.list_embedding_inputs(expert_name):
        embedding_width = sum(widths[spec.input_name] for spec in specs)
        if expert_name == ABMIL_EXPERT:
            return build_abmil(embedding_width, class_count)
        if not config.use_transmil:
            return ImageExpert(embedding_width, class_count)
        return Expert(build_image_projection(embedding_width), class_count)
    patch_encoder = _build_graph_encoder(config, expert_name)
    if config.use_transmil:
        return Expert(patch_encoder, class_count)
    return AttentionExpert(patch_encoder, build_multi_head_attention(class_count))


def build_fusion(config: ModelConfig, class_count: int) -> nn.Module:
    """Return the method's untrained fusion, or an equally weighted sum if it defines none."""
    if config.spec.custom_fusion is not None:
        return CustomFusion(config.spec.custom_fusion, class_count)
    if not config.spec.fusion_module:
        return WeightedSum(len(config.expert_names))
    fusion: nn.Module = import_module(config.spec.fusion_module).build_fusion(class_count)
    return fusion


def build_member(config: ModelConfig, class_count: int) -> EnsembleMember:
    """Return an untrained ensemble member."""
    if module_name := config.spec.model_module:
        member: EnsembleMember = import_module(module_name).build_member(config, class_count)
        return member
    experts = {name: build_expert(config, name, class_count) for name in config.expert_names}
    return EnsembleMember(experts, build_fusion(config, class_count))
