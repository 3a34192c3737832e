"""The adapter for PyTorch modules and exported programs, which are scored as at inference."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch

from redan.core.arrays import Floats
from redan.core.errors import InputError
from redan.models.containers import Batch
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lowered
from redan.models.graphs.interpretation import Interpretation
from redan.models.graphs.symbolic import graph_parameters
from redan.models.libraries.torch.archive import read_archive
from redan.models.libraries.torch.program import ExportedModule, from_exported
from redan.models.libraries.torch.runner import (
    NAME,
    ModuleRunner,
    inference_copy,
    private_runner,
    score_output,
    type_and_device,
)
from redan.models.libraries.torch.tracing import trace
from redan.models.public_rows import as_dense, as_matrix


def open_file(path: Path, options: Options) -> Detector:
    """A detector from a file of `torch.export.save`."""
    return adapt(read_archive(path, options.trust_pickle), options)


def adapt(model: object, options: Options) -> Detector:
    """A detector from a module or an ExportedProgram."""
    if isinstance(model, torch.export.ExportedProgram):
        model = from_exported(model)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"A {type(model).__name__} is no PyTorch model. Pass the torch.nn.Module itself.")
    shape = model.shape if isinstance(model, ExportedModule) else None
    runner = private_runner(model, shape, options.data)
    interpretation = Interpretation.of(
        runner.run, runner.width, NAME, options, ends_in_sum=runner.ends_in_sum()
    )

    @cache
    def lower() -> Lowered:
        _require_known_rounding(runner)
        with runner.lock:
            return interpretation.lower(trace(runner, runner.shape, runner.dtype))

    parameters = sum(parameter.numel() for parameter in runner.parameters())
    return Detector(
        f"PyTorch, {parameters:,} parameters",
        score=interpretation.scorer(runner.run, NAME),
        lower=lower,
        threshold=interpretation.threshold,
        probability=interpretation.probability,
        width=runner.width,
        notes=interpretation.notes,
        parameters=graph_parameters(lower, lambda: _arrays(runner.module)),
        # A program is already Redan's own reading of the export, so there is nothing else to ask.
        public=None
        if isinstance(model, ExportedModule)
        else interpretation.public(_owners_call(model, runner.shape)),
    )


def _arrays(module: torch.nn.Module) -> dict[str, Floats]:
    tensors = dict(module.named_buffers()) | dict(module.named_parameters())
    if isinstance(module, ExportedModule):
        tensors = dict(zip(module.names, module.tensors, strict=True))
    return {name: tensor.detach().cpu().double().numpy() for name, tensor in tensors.items()}


def _require_known_rounding(runner: ModuleRunner) -> None:
    if runner.dtype not in (torch.float32, torch.float64) or runner.device.type != "cpu":
        dtype = str(runner.dtype).removeprefix("torch.")
        raise NotLowerable(
            f"it runs as {dtype} on {runner.device}, whose rounding is unknown; "
            "`model.float().cpu()` can be proved"
        )
    kernels = (getattr(torch.backends.mkldnn, name, None) for name in ("matmul", "conv"))
    if any(getattr(kernel, "fp32_precision", "none") == "bf16" for kernel in kernels):
        raise NotLowerable("PyTorch is set to multiply float32 matrices as bfloat16")


def _owners_call(module: torch.nn.Module, shape: tuple[int, ...]) -> Callable[[Batch], Floats]:
    """The module's output for the owner's rows, in its own type and on its own device."""
    dtype, device = type_and_device(module)

    @cache
    def deployed() -> torch.nn.Module:
        # Calling the module itself could alter it: in training mode, batch normalisation updates its means.
        return inference_copy(module)

    def call(rows: Batch) -> Floats:
        cells = np.array(as_dense(as_matrix(rows, {})), np.float64)
        # The first row goes in twice, since a module may squeeze away a batch of one.
        batch = torch.tensor(np.vstack([cells[:1], cells]), dtype=dtype, device=device).reshape(shape)
        with torch.no_grad():
            return score_output(deployed()(batch))[1:].double().cpu().numpy()

    return call
