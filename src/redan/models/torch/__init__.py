"""PyTorch modules and exported programs, scored by a private copy in inference mode."""

import copy
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from redan.core.arrays import Floats
from redan.core.errors import InputError, first_line, require
from redan.models.detector import Detector, NotLowerable, Options
from redan.models.forms import Lowered
from redan.models.graphs.reading import Reading

torch = require("torch", "A PyTorch model")

NAME = "PyTorch model"
_SUMS = ("Addmm", "Mm", "Mv", "Linear")
_PASSING = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Select",
    "Slice",
    "Clone",
    "ToCopy",
    "AddB",
)


def open_file(path: Path, options: Options) -> Detector:
    """A detector from a file of `torch.export.save`."""
    from redan.models.torch.archive import read_archive

    return adapt(read_archive(path, options.trust_pickle), options)


def adapt(model: Any, options: Options) -> Detector:
    """A detector from a module or an ExportedProgram."""
    from redan.models.torch.program import Program, from_exported
    from redan.models.torch.tracing import follow

    if isinstance(model, torch.export.ExportedProgram):
        model = from_exported(model)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"A {type(model).__name__} is no PyTorch model. Pass the torch.nn.Module itself.")
    shape = model.shape if isinstance(model, Program) else None
    network, notes = _prepared(model, shape, options)
    reading = Reading.of(network.run, network.width, NAME, options, network.ends_in_sum())

    @cache
    def lower() -> Lowered:
        if network.dtype not in (torch.float32, torch.float64) or network.device.type != "cpu":
            raise NotLowerable(
                f"it runs only as {network.dtype} on {network.device}, whose rounding is unknown"
            )
        matmul = getattr(torch.backends.mkldnn, "matmul", None)
        if getattr(matmul, "fp32_precision", "none") == "bf16":
            raise NotLowerable("PyTorch is set to multiply float32 matrices as bfloat16")
        with network.lock:
            return reading.lower(follow(network, network.shape, network.dtype))

    parameters = sum(parameter.numel() for parameter in network.parameters())
    return Detector(
        f"PyTorch, {parameters:,} parameters",
        reading.scorer(network.run, NAME),
        lower,
        None,
        reading.probability,
        width=network.width,
        notes=(*reading.notes, *notes),
        source=network.module,
    )


class Network(torch.nn.Module):  # type: ignore[name-defined]
    """A module with one tensor for its output, and the rows that it takes. A batch size of -1 is free."""

    def __init__(self, module: Any, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        super().__init__()
        self.module, self.shape, self.dtype, self.device = module, shape, dtype, device
        self.width = int(np.prod(shape[1:]))
        # Nothing says that the user's `forward` can be entered from two threads at once.
        self.lock = threading.Lock()

    def forward(self, x: Any) -> Any:
        answer = self.module(x)
        if isinstance(answer, Mapping):
            named = [answer[key] for key in ("logits", "probabilities", "probs", "scores") if key in answer]
            answer = named[:1] or list(answer.values())
        if isinstance(answer, tuple | list):
            # Beside its scores, a network may give its hidden features, which are wider.
            widths = [part.numel() if isinstance(part, torch.Tensor) else np.inf for part in answer]
            if widths.count(min(widths)) > 1:
                raise InputError(
                    f"The {NAME} gives several outputs. Wrap it in a module that gives its scores only."
                )
            answer = answer[widths.index(min(widths))]
        return answer

    def tensor(self, rows: Floats) -> Any:
        return torch.from_numpy(rows).to(self.device, self.dtype).reshape(len(rows), *self.shape[1:])

    def run(self, rows: Floats) -> Any:
        # One row goes in twice, as a module may squeeze its batch away, and is traced for several.
        count, step = len(rows), self.shape[0] if self.shape[0] > 0 else max(2, len(rows))
        batches = self.tensor(np.vstack([rows, rows[[0] * (-count % step)]])).split(step)
        with self.lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
            answers = [self(batch).detach().to("cpu", torch.float64) for batch in batches]
        if step > 1 and answers[0].shape[:1] != (step,):
            raise ValueError(f"its output has the shape {tuple(answers[0].shape)} for {step:,} rows")
        return torch.cat([answer.reshape(step, -1) for answer in answers])[:count].numpy()

    def ends_in_sum(self) -> bool:
        """Whether the output is a weighted sum, which no probability is."""
        with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
            rows = self.tensor(np.zeros((self.shape[0] if self.shape[0] > 0 else 2, self.width)))
            step = self(rows.requires_grad_().clone()).grad_fn
            while step.name().startswith(_PASSING):
                step = next(before for before, _ in step.next_functions if before is not None)
            return step.name().startswith(_SUMS)
        return False


def _prepared(model: Any, shape: tuple[int, ...] | None, options: Options) -> tuple[Network, tuple[str, ...]]:
    """A copy that runs: on the CPU in float32 or float64 if it can, or else as the model is."""
    while isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)
    held = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    own = (held[0].dtype, held[0].device) if held else (torch.float32, torch.device("cpu"))
    plain = (torch.float64 if own[0] == torch.float64 else torch.float32, torch.device("cpu"))
    failures = []
    for dtype, device in dict.fromkeys((plain, own)):
        module = _copied(model)
        for candidate in [shape] if shape else _shapes(model, options):
            network = Network(module, candidate, dtype, device)
            try:
                if (dtype, device) != own:
                    module.to(device, dtype)
                network.run(np.zeros((3, network.width)))
            except InputError:
                raise
            except Exception as error:
                failures.append(error)
                continue
            note = (
                f"The model is {own[0]} on {own[1]}. Scores and proofs are those of a {dtype} copy "
                "on the CPU, whose rounding differs."
            )
            return network, (note.replace("torch.", ""),) * ((dtype, device) != own)
    cause = first_line(failures[0]) if failures else "its number of columns is unknown"
    raise InputError(
        f"The {NAME} does not run on the data: {cause}. Its forward must take one batch of rows."
    )


def _copied(model: Any) -> Any:
    # Tensors computed from parameters, as weight normalisation keeps, cannot be copied until detached.
    kept = (value for module in model.modules() for value in vars(module).values())
    memo = {
        id(value): value.detach().clone() for value in kept if getattr(value, "grad_fn", None) is not None
    }
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            module = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"The {NAME} cannot be copied: {first_line(error)}. Pass a function from rows to scores."
        ) from error
    # The module of an exported program refuses to change its mode.
    with suppress(NotImplementedError):
        module.eval()
    return module


def _shapes(model: Any, options: Options) -> Iterator[tuple[int, ...]]:
    """The data's width, then those that the model's weights suggest."""
    widths = [len(options.data.names), *(weight.shape[-1] for weight in model.parameters() if weight.ndim)]
    return ((-1, width) for width in dict.fromkeys(widths) if width)
