"""Inference with frozen networks: OpenVINO on the CPU, and torch in float16 on a GPU."""

import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, ensure_cached_files, get_cache_directory
from qulymph.runtime.devices import choose_device, describe_runtime
from qulymph.runtime.threads import CORE_COUNT, CUDA_TILE_BATCH_SIZE, WORKER_COUNT

if TYPE_CHECKING:
    from torch.nn import Module

type Network = Callable[[NDArray[np.uint8]], list[NDArray[np.float32]]]
"""A thread-safe function from (N, H, W, 3) uint8 RGB images to a network's outputs."""

OUT_OF_GPU_MEMORY = "The GPU has too little memory; close what else uses it, or give --device cpu."

_network_cache: dict[tuple[str, str], Network] = {}
_network_cache_lock = threading.Lock()


def import_openvino() -> ModuleType:
    """Import OpenVINO without its telemetry package, which would send a network request."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino  # type: ignore[no-any-return]


def _export_module(module: Module, size_px: int | None) -> object:
    """Export for any batch size, and square images of `size_px` or else any multiples of 16."""
    import torch
    from torch.export import Dim

    image_dimensions = {} if size_px else {1: 16 * Dim("rows"), 2: 16 * Dim("columns")}
    example = torch.zeros(2, size_px or 64, size_px or 96, 3, dtype=torch.uint8)
    dynamic_shapes = [{0: Dim.AUTO, **image_dimensions}]
    return torch.export.export(module.eval(), (example,), dynamic_shapes=dynamic_shapes)


def _apply_int8_quantisation(model: Any) -> None:
    """Quantise, in place, each clamped activation and the convolutions that consume it."""
    ops = import_openvino().opset13
    for node in model.get_ordered_ops():
        if node.get_type_name() != "Clamp":
            continue
        low = np.float32(node.get_min())
        high = np.float32(node.get_max())
        if low < 0:  # Zero must be one of the 256 levels, or padding would not be zero.
            high = max(high, -low)
            low = high * np.float32(-128 / 127)
        quantised = ops.fake_quantize(node.input_value(0), low, high, low, high, 256)
        for consumer in node.output(0).get_target_inputs():
            consumer.replace_source_output(quantised.output(0))
            if consumer.get_node().get_type_name() == "Convolution":
                weights_input = consumer.get_node().input(1)
                kernel = weights_input.get_source_output().get_node().data
                # 7-bit weights: with 8 bits, the sums saturate on CPUs that have only AVX2.
                scales = np.abs(kernel).max((1, 2, 3), keepdims=True).clip(1e-8) / 63
                int8_kernel = ops.constant((kernel / scales).round().astype(np.int8))
                dequantised = ops.multiply(ops.convert(int8_kernel, "f32"), scales)
                weights_input.replace_source_output(dequantised.output(0))


def _fuse_pixel_shuffles(model: Any) -> None:
    """Replace each output's reshape, transpose and reshape with the faster DepthToSpace."""
    ops = import_openvino().opset13
    for result in model.get_results():
        node = result.input_value(0).get_node()
        if node.get_type_name() == "Reshape" and "aten.pixel_shuffle" in node.get_friendly_name():
            first_reshape = node.input_value(0).get_node().input_value(0).get_node()
            factor = first_reshape.get_output_partial_shape(0)[2].get_length()
            fused = ops.depth_to_space(first_reshape.input_value(0), "depth_first", factor)
            result.input(0).replace_source_output(fused.output(0))


def convert_network(
    build: Callable[[], Module], name: str, size_px: int | None = None, quantise: bool = False
) -> Path:
    """Convert the module that `build` returns to OpenVINO, and return the path of its .xml file.

    With `quantise`, layers after clamped activations use int8. `size_px` fixes the input's height
    and width. The converted model is cached under `name`, so later runs do not import torch.
    """
    openvino = import_openvino()
    key = compute_digest(name, size_px, quantise, describe_runtime("cpu"))
    model_path = get_cache_directory() / "networks" / key / "network.xml"

    def convert_module(directory: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            model = openvino.convert_model(_export_module(build(), size_px))
        model.reshape([-1, size_px or -1, size_px or -1, 3])
        _fuse_pixel_shuffles(model)
        if quantise:
            _apply_int8_quantisation(model)
        try:
            openvino.save_model(model, directory / model_path.name, compress_to_fp16=False)
        except RuntimeError as error:  # OpenVINO raises this for a full disk.
            raise OSError("the converted network could not be saved") from error

    ensure_cached_files([model_path, model_path.with_suffix(".bin")], convert_module)
    return model_path


def compile_openvino_model(model_path: Path, size_px: int | None = None) -> Network:
    """Compile a model from `convert_network` for the CPU, in float32."""
    settings = {
        "NUM_STREAMS": WORKER_COUNT,
        "INFERENCE_NUM_THREADS": CORE_COUNT,
        "ENABLE_CPU_PINNING": False,
        # The default is 16 bits on newer CPUs, so results would differ between machines.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    compiled_model = import_openvino().Core().compile_model(model_path, "CPU", settings)
    idle_requests: deque[Any] = deque()

    def run_network(rgb: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        try:
            request = idle_requests.pop()
        except IndexError:
            request = compiled_model.create_infer_request()
        outputs = list(request.infer(np.ascontiguousarray(rgb)).to_tuple())
        idle_requests.append(request)
        return outputs

    # OpenVINO's bindings initialise in the first call, and deadlock if two threads make it.
    run_network(np.zeros((1, size_px or 16, size_px or 16, 3), np.uint8))
    return run_network


def compile_openvino_network(
    build: Callable[[], Module], name: str, size_px: int | None = None, quantise: bool = False
) -> Network:
    """Convert and compile a module for the CPU; the parameters are those of `convert_network`."""
    return compile_openvino_model(convert_network(build, name, size_px, quantise), size_px)


def run_with_batch_splitting[Result](
    function: Callable[[NDArray[Any]], Result], batch: NDArray[Any]
) -> list[Result]:
    """Return `[function(batch)]`, halving the batch recursively if the GPU runs out of memory."""
    try:
        return [function(batch)]
    except RuntimeError as error:  # MPS does not raise torch.OutOfMemoryError.
        if "out of memory" not in str(error):
            raise
    if len(batch) == 1:
        raise QulymphError(OUT_OF_GPU_MEMORY)
    halves = np.array_split(batch, 2)
    return [result for half in halves for result in run_with_batch_splitting(function, half)]


def _wrap_serial_network(module: Module, device: str) -> Network:
    """Wrap `module` for the CPU or MPS, with one call at a time."""
    import torch

    module = module.eval().to(device)
    lock = threading.Lock()

    def run_network(rgb: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        pixels = torch.tensor(rgb)
        with lock, torch.inference_mode(), torch.autocast(device, torch.float16, device != "cpu"):
            outputs = [output.contiguous().cpu() for output in module(pixels.to(device))]
        return [output.float().numpy() for output in outputs]

    return run_network


def wrap_torch_network(module: Module, device: str, has_fixed_size: bool = True) -> Network:
    """Wrap `module` for inference on `device`, in float16 on a GPU.

    Without `has_fixed_size`, each call passes one tile, and every output is a (1, C, H/k, W/k) map.
    """
    run_batch: Network
    if device == "cuda":
        from qulymph.runtime.streams import StreamNetwork, TileBatchNetwork

        if not has_fixed_size:
            return TileBatchNetwork(module, device, CUDA_TILE_BATCH_SIZE)
        run_batch = StreamNetwork(module, device)
    else:
        run_batch = _wrap_serial_network(module, device)

    def run_network(rgb: NDArray[np.uint8]) -> list[NDArray[np.float32]]:
        chunk_outputs = run_with_batch_splitting(run_batch, rgb)
        if len(chunk_outputs) == 1:
            return chunk_outputs[0]
        return [np.concatenate(chunks) for chunks in zip(*chunk_outputs, strict=True)]

    return run_network


def load_network(
    build: Callable[[], Module],
    name: str,
    device: str,
    size_px: int | None = None,
    quantise: bool = False,
) -> Network:
    """Return the module that `build` creates, on the fastest runtime for `device`.

    Each `name` is loaded once per process and device. See `compile_openvino_network` for `size_px`
    and `quantise`; the latter applies only to the CPU.
    """
    device = choose_device(device)
    with _network_cache_lock:
        if (name, device) not in _network_cache:
            if device == "cpu":
                network = compile_openvino_network(build, name, size_px, quantise)
            else:
                network = wrap_torch_network(build(), device, size_px is not None)
            _network_cache[name, device] = network
        return _network_cache[name, device]
