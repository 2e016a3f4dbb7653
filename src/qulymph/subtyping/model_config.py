"""The configuration of a subtype model, and the features that it needs from a slide."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qulymph.errors import QulymphError
from qulymph.features.bag import (
    CONTEXT_EMBEDDING,
    IMAGE_EMBEDDING,
    Bag,
    EmbeddingSpec,
    EmbeddingVariant,
)
from qulymph.features.encoders.encoder import CELL_ENCODER, DEFAULT_ENCODER, Encoder
from qulymph.features.encoders.module import ModuleEncoder
from qulymph.features.extraction import ExtractionPlan
from qulymph.features.extractors import (
    FINEST_DETAIL_MPP,
    PATCH_PX,
    EmbeddingExtractor,
    PatchTransform,
    PixelExtractor,
    TissueGraphExtractor,
)
from qulymph.features.imported.spec import FeatureSpec
from qulymph.subtyping.methods import ABMIL_EXPERT, HACT_EXPERT, IMAGE_EXPERT, METHODS, MethodSpec

if TYPE_CHECKING:
    from torch.nn import Module

DEFAULT_BACKBONES = "inception_v3", "xception"
"""The pair in the stacked-ensemble paper. The method `cnn` uses the first."""
_BACKBONE_PX = 160
"""The input size of a backbone, and of an image encoder with `textures`."""


@dataclass(frozen=True)
class ModelConfig:
    """All that defines a subtype model before training. The defaults are those of format 2."""

    method: str
    """A key of `METHODS`."""
    encoders: tuple[Encoder, ...]
    """The image encoder, followed by HACT-Net's region encoder; or a stacked method's backbones."""
    paper_preset: bool = True
    """As published: one member, cell types as the only node feature, no colour normalisation."""
    use_context: bool = False
    """Whether the image expert also receives `CONTEXT_EMBEDDING`."""
    fine_tuned: bool = False
    requires_cells: bool = True
    """Whether only patches with `MIN_CELLS` cells are scored, instead of all tissue patches."""
    detail_mpp: float = FINEST_DETAIL_MPP
    """The pixel size of the coarsest training slide, so that sharpness cannot predict the class."""
    uncalibrated: bool = False
    """Whether the training images had no pixel size, and were scaled to a common width."""
    input_widths: dict[str, int] = field(default_factory=dict)
    """`Bag.input_widths` of the training bags."""
    imported_features: FeatureSpec | None = None
    """The features that replace the image encoder's; `encoders` is then empty."""
    use_transmil: bool = True
    """Whether the experts are the paper's, instead of those of `qulymph.models.attention`."""

    def __getstate__(self) -> tuple[dict[str, Any], MethodSpec]:
        return vars(self), self.spec

    def __setstate__(self, state: tuple[dict[str, Any], MethodSpec]) -> None:
        # A worker process lacks the methods of `register_fusion` until it receives a config.
        attributes, spec = state
        vars(self).update(attributes)
        METHODS[self.method] = spec

    @property
    def spec(self) -> MethodSpec:
        """The method's entry in `METHODS`."""
        return METHODS[self.method]

    @property
    def expert_names(self) -> list[str]:
        """The keys of a member's experts. They are stored in the state dict."""
        if self.spec.is_stacked:
            return [f"backbone {encoder.weights_digest[:8]}" for encoder in self.encoders]
        return list(self.spec.expert_names)

    @property
    def expert_titles(self) -> list[str]:
        """The experts' names for display."""
        if self.spec.is_stacked:
            return [encoder.title for encoder in self.encoders]
        return self.expert_names

    @property
    def feature_titles(self) -> list[str]:
        """The encoders with their licences, or the imported features, for display."""
        sources = [self.imported_features] if self.imported_features else self.encoders
        return [str(source) for source in sources]

    @property
    def title(self) -> str:
        """The method's name for display, with the backbone if there is a model per backbone."""
        if self.spec.is_stacked and not self.spec.combines_backbones:
            return f"{self.method} {self.expert_titles[0]}"
        return self.method

    @property
    def primary_embedding(self) -> EmbeddingSpec:
        """The embedding for out-of-distribution detection and for export."""
        return EmbeddingSpec(self.expert_names[0]) if self.spec.is_stacked else IMAGE_EMBEDDING

    def apply_preset(self, preset: str | None) -> Self:
        """Return a copy with the published settings or, if `preset` is None, the default ones."""
        has_coordinates = not self.imported_features or self.imported_features.has_coordinates
        use_context = not preset and not self.spec.is_stacked and has_coordinates
        return replace(
            self, paper_preset=bool(preset), use_context=use_context, use_transmil=bool(preset)
        )

    def list_embedding_inputs(self, expert_name: str) -> list[EmbeddingSpec]:
        """Return the embeddings that are concatenated to form an expert's input, in order."""
        if self.spec.is_stacked:
            return [] if self.fine_tuned else [EmbeddingSpec(expert_name)]
        if expert_name == ABMIL_EXPERT:
            return [IMAGE_EMBEDDING]
        if expert_name != IMAGE_EXPERT:
            return []
        return [IMAGE_EMBEDDING, CONTEXT_EMBEDDING] if self.use_context else [IMAGE_EMBEDDING]

    def select_expert_inputs(self, bag: Bag, expert_name: str) -> Bag:
        """Return `bag` with only the features that the expert reads."""
        return bag.select_features(
            self.list_embedding_inputs(expert_name),
            tissue_graph=expert_name == HACT_EXPERT,
            pixels=self.fine_tuned,
        )


def _plan_embeddings(
    config: ModelConfig, training: bool
) -> dict[EmbeddingSpec, EmbeddingExtractor]:
    if not config.spec.is_stacked:
        transform = PatchTransform.NONE if config.paper_preset else PatchTransform.NORMALISE
        encoder = config.encoders[0]
        size_px = _BACKBONE_PX if encoder.textures else PATCH_PX
        return {IMAGE_EMBEDDING: EmbeddingExtractor(encoder, size_px, transform)}
    transform = PatchTransform.ROTATE if config.paper_preset else PatchTransform.ROTATE_AND_RESTAIN
    extractors = {}
    for name, encoder in zip(config.expert_names, config.encoders, strict=True):
        extractors[EmbeddingSpec(name)] = EmbeddingExtractor(encoder, _BACKBONE_PX)
        if training:
            augmented = EmbeddingSpec(name, EmbeddingVariant.AUGMENTED)
            extractors[augmented] = EmbeddingExtractor(encoder, _BACKBONE_PX, transform)
    return extractors


def plan_extraction(configs: Sequence[ModelConfig], training: bool = False) -> ExtractionPlan:
    """Return the union of the features that `configs` need.

    The configs must agree in `detail_mpp` and `use_context`. `training` adds the augmented
    embeddings of stacked methods.
    """
    embeddings: dict[EmbeddingSpec, EmbeddingExtractor] = {}
    tissue_graph = None
    pixels = None
    for config in configs:
        embeddings |= _plan_embeddings(config, training)
        if config.spec.uses_tissue_graph:
            tissue_graph = TissueGraphExtractor(config.encoders[1])
        if config.fine_tuned:
            pixels = PixelExtractor(_BACKBONE_PX)
    first = configs[0]
    return ExtractionPlan(first.detail_mpp, embeddings, tissue_graph, pixels, first.use_context)


def _validate_options(
    methods: Sequence[str],
    encoder: str | Path | Module | None,
    backbones: Sequence[str | Path],
    fine_tune: bool,
    preset: str | None,
) -> None:
    for method in methods:
        if method not in METHODS:
            raise QulymphError(f"There is no method '{method}'; choose from {', '.join(METHODS)}.")
    if preset not in (None, "paper"):
        raise QulymphError(f"There is no preset '{preset}'; the only one is paper.")
    specs = [METHODS[method] for method in methods]
    if (backbones or fine_tune) and not any(spec.is_stacked for spec in specs):
        raise QulymphError("--backbone and --fine-tune need --method cnn or --method ensemble.")
    if encoder and all(spec.is_stacked for spec in specs):
        raise QulymphError(f"--method {methods[0]} takes --backbone, not --encoder.")
    if len(backbones) == 1 and any(spec.combines_backbones for spec in specs):
        raise QulymphError("An ensemble needs two backbones or more; give another --backbone.")


def accepts_imported_features(method: str) -> bool:
    """Return whether `method` can score the patches of a feature file."""
    spec = METHODS[method]
    return not (spec.is_stacked or spec.uses_tissue_graph or spec.uses_morphometry)


def _build_imported_config(method: str, encoder: object) -> ModelConfig:
    """Return the config for imported features, whose properties `build_dataset` determines."""
    if encoder is not None:
        raise QulymphError("Imported features replace the encoder; leave out --encoder.")
    if not accepts_imported_features(method):
        raise QulymphError(
            f"The method {method} computes its own features, and accepts no imported ones; give "
            "slides without --features, or another --method."
        )
    return ModelConfig(method, (), imported_features=FeatureSpec())


def _fetch_backbones(
    names: Sequence[str | Path], specs: Sequence[MethodSpec]
) -> tuple[Encoder, ...]:
    """Return the distinct backbones in `names`, or the defaults for `specs` if it is empty."""
    if not names:
        needs_pair = any(spec.combines_backbones for spec in specs)
        names = DEFAULT_BACKBONES if needs_pair else DEFAULT_BACKBONES[:1]
    backbones = tuple(dict.fromkeys(Encoder.fetch(name, textures=True) for name in names))
    if len({backbone.title for backbone in backbones}) < len(backbones):
        raise QulymphError("Two backbones have one architecture; evaluate them in separate runs.")
    return backbones


def build_model_configs(
    methods: Sequence[str],
    encoder: str | Path | Module | None,
    backbones: Sequence[str | Path],
    fine_tune: bool,
    preset: str | None,
    imports_features: bool = False,
) -> list[ModelConfig]:
    """Validate the options, fetch the networks and return one config per method.

    The method `cnn` gives one config per backbone.
    """
    methods = list(dict.fromkeys(methods))
    backbones = list(dict.fromkeys(backbones))
    _validate_options(methods, encoder, backbones, fine_tune, preset)
    if imports_features:
        return [_build_imported_config(method, encoder).apply_preset(preset) for method in methods]
    specs = [METHODS[method] for method in methods]
    backbone_encoders: tuple[Encoder, ...] = ()
    if any(spec.is_stacked for spec in specs):
        backbone_encoders = _fetch_backbones(backbones, specs)
    image_encoders: tuple[Encoder, ...] = ()
    if encoder is not None and not isinstance(encoder, str | Path):
        image_encoders = (ModuleEncoder.from_module(encoder),)
    elif not all(spec.is_stacked for spec in specs):
        # Texture statistics cost a third of the last layer; docs/speed.md compares their accuracy.
        textures = not encoder and not preset
        image_encoders = (Encoder.fetch(encoder or DEFAULT_ENCODER, textures),)

    configs = []
    for method, spec in zip(methods, specs, strict=True):
        if spec.combines_backbones:
            configs.append(ModelConfig(method, backbone_encoders, fine_tuned=fine_tune))
        elif spec.is_stacked:
            for backbone in backbone_encoders:
                configs.append(ModelConfig(method, (backbone,), fine_tuned=fine_tune))
        elif spec.uses_tissue_graph:
            configs.append(ModelConfig(method, (*image_encoders, Encoder.fetch(CELL_ENCODER))))
        else:
            configs.append(ModelConfig(method, image_encoders))
    return [config.apply_preset(preset) for config in configs]
