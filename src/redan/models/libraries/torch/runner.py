"""A private copy of the user's PyTorch module, as a function from rows to one tensor of scores."""

import copy
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from redan.core.arrays import Floats
from redan.core.errors import InputError, first_line
from redan.models.detector import DataFacts
from redan.models.libraries.torch._compat import original_module

NAME = "PyTorch model"
CPU = torch.device("cpu")
# The keys under which a dictionary of outputs holds the scores, in order of preference.
_SCORE_KEYS = ("logits", "probabilities", "probs", "scores")
# How the names of autograd's nodes start: for weighted sums, and for steps after which a sum is still one.
_SUMS = ("Addmm", "Mm", "Mv", "Linear")
_KEEP_SUM = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze"),
    *("Select", "Slice", "Clone", "ToCopy", "AddB"),
)


class ModuleRunner(nn.Module):
    """A module, with the shape, type and device of the rows that it takes. A batch size of -1 is free."""

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.module = module
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.width = int(np.prod(shape[1:]))
        # Nothing says that the user's `forward` can be entered from two threads at once.
        self.lock = threading.Lock()

    def forward(self, x: Tensor) -> Tensor:
        return score_output(self.module(x))

    def run(self, rows: Floats) -> Floats:
        """The output for these rows, as a matrix."""
        count = len(rows)
        # A single row goes in twice, since a module may squeeze away a batch of one.
        step = self.shape[0] if self.shape[0] > 0 else max(2, count)
        padding = rows[[0] * (-count % step)]
        batches = self._tensor(np.vstack([rows, padding])).split(step)
        with self.lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
            answers = [self(batch).detach().to(CPU, torch.float64) for batch in batches]
        if step > 1 and answers[0].shape[:1] != (step,):
            raise ValueError(f"its output has the shape {tuple(answers[0].shape)} for {step:,} rows")
        return torch.cat([answer.reshape(step, -1) for answer in answers])[:count].numpy()

    def ends_in_sum(self) -> bool:
        """Whether the output is a weighted sum, as autograd's record of one call shows."""
        with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
            step = self(self._differentiable_rows()).grad_fn
            while step.name().startswith(_KEEP_SUM):
                step = next(before for before, _ in step.next_functions if before is not None)
            return step.name().startswith(_SUMS)
        return False

    def scores_feed_another_output(self) -> bool:
        """Whether another output is computed from the one taken for scores, which is then an embedding."""
        with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
            candidates = _candidates(self.module(self._differentiable_rows()))
            scores = score_output(candidates)
            others = [part.sum() for part in candidates if part is not scores and part.requires_grad]
            return torch.autograd.grad(others, scores, allow_unused=True)[0] is not None
        return False

    def _differentiable_rows(self) -> Tensor:
        rows = self._tensor(np.zeros((self.shape[0] if self.shape[0] > 0 else 2, self.width)))
        # A clone, since `forward` may work in place.
        return rows.requires_grad_().clone()

    def _tensor(self, rows: Floats) -> Tensor:
        return torch.from_numpy(rows).to(self.device, self.dtype).reshape(len(rows), *self.shape[1:])


def score_output(answer: object) -> Tensor:
    """The scores among a module's outputs: those under a telling key, or else the narrowest.

    Beside its scores, a network may give its hidden features, which are wider.
    """
    candidates = _candidates(answer)
    sizes = [part.numel() for part in candidates]
    if sizes.count(min(sizes)) > 1:
        raise _several_outputs()
    return candidates[sizes.index(min(sizes))]


def _candidates(answer: object) -> list[Tensor]:
    if isinstance(answer, Mapping):
        answer = [answer[key] for key in _SCORE_KEYS if key in answer][:1] or list(answer.values())
    parts = answer if isinstance(answer, tuple | list) else [answer]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if not tensors:
        raise TypeError("it gives no tensor")
    return tensors


def _several_outputs() -> InputError:
    return InputError(f"The {NAME} gives several outputs. Wrap it in a module that gives its scores only.")


def type_and_device(module: nn.Module) -> tuple[torch.dtype, torch.device]:
    """The type and the device of the module's weights."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            return tensor.dtype, tensor.device
    return torch.float32, CPU


def private_runner(module: nn.Module, shape: tuple[int, ...] | None, data: DataFacts) -> ModuleRunner:
    """A copy of the module that runs, in the module's own type.

    It runs on the CPU where that changes nothing but the order of its sums, which the lowered form's error
    bound allows for. Otherwise it stays on its own device.
    Without the `shape` of its input, the table's width is tried first.
    """
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = original_module(module)
    dtype, own_device = type_and_device(module)
    devices = [CPU, own_device] if _rounds_as_ieee(dtype, own_device) else [own_device]
    failures = []
    for device in dict.fromkeys(devices):
        copied = inference_copy(module)
        for candidate in [shape] if shape else _likely_shapes(module, data):
            runner = ModuleRunner(copied, candidate, dtype, device)
            try:
                if device != own_device:
                    copied.to(device)
                runner.run(np.zeros((3, runner.width)))
            except InputError:
                raise
            except Exception as error:
                failures.append(error)
                continue
            if runner.scores_feed_another_output():
                raise _several_outputs()
            return runner
    cause = first_line(failures[0]) if failures else "its number of columns is unknown"
    raise InputError(
        f"The {NAME} does not run on the data: {cause}. Its forward must take one batch of rows."
    )


def _rounds_as_ieee(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products on an accelerator are known to have the full precision of float32 or float64."""
    if device.type != "cuda" or dtype not in (torch.float32, torch.float64):
        return False
    matmul = torch.backends.cuda.matmul
    # PyTorch 2.9 replaced `allow_tf32`, and forbids reading it once the new setting is in use.
    uses_tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return dtype == torch.float64 or not uses_tf32


def inference_copy(module: nn.Module) -> nn.Module:
    """A deep copy in eval mode."""
    # Tensors computed from parameters, as weight normalisation keeps, cannot be copied until detached.
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = [value for value in attributes if getattr(value, "grad_fn", None) is not None]
    memo = {id(value): value.detach().clone() for value in computed}
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            copied = copy.deepcopy(module, memo)
    except Exception as error:
        raise InputError(
            f"The {NAME} cannot be copied: {first_line(error)}. Pass a function from rows to scores."
        ) from error
    # The module of an exported program refuses to change its mode.
    with suppress(NotImplementedError):
        copied.eval()
    return copied


def _likely_shapes(module: nn.Module, data: DataFacts) -> list[tuple[int, ...]]:
    """The data's width, those that the module's weights suggest, and then rows as sequences."""
    own = [len(data.names), len(data.names) + data.identifiers]
    if not data.from_file:
        # A convolution may run on either, and a frame in memory is meant whole.
        own.reverse()
    widths = [*own, *(weight.shape[-1] for weight in module.parameters() if weight.ndim)]
    sequences = [shape for width in own for shape in ((-1, 1, width), (-1, width, 1))]
    return [shape for shape in dict.fromkeys([*((-1, width) for width in widths), *sequences]) if all(shape)]
