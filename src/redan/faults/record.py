"""The result.json of `redan bitflip`. docs/bit-faults.md explains its keys."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from redan.faults.engines.base import Role
from redan.faults.quantization import Storage
from redan.models.inputs import ThresholdOrigin
from redan.report.records import RunInputs

Aim = Literal["accuracy", "quiet"]
# Whose arrays a flip's index counts: the model's own library's, or those of Redan's stored form.
TensorLayout = Literal["library", "redan"]


class LogLikelihoods(TypedDict, total=False):
    # Only for an HMM: the mean log-likelihood of each class's model on that class.
    log_likelihood: dict[str, float]


class Rates(LogLikelihoods):
    accuracy: float
    detection: float
    false_positives: float


class ParameterPlace(TypedDict, total=False):
    feature: str | None
    piece: int
    point: int
    state: int
    to: int
    input: int
    gate: int
    unit: int
    tree: int
    node: int
    leaf: int


class FlipRecord(Rates, ParameterPlace):
    """One flip, with the rates after it and all before it."""

    tensor: str
    index: int
    bit: int
    old: float
    new: float
    chosen_on: NotRequired[Rates]


class FlipPath(TypedDict):
    flips: list[FlipRecord]
    frontier: list[Rates]


class HeldOutFlips(FlipPath):
    chosen_on: int
    judged_on: int
    baseline: float
    start: Rates


class TensorRecord(TypedDict):
    name: str
    role: Role
    shape: list[int]
    stored: bool
    flips: int
    worst_single: Rates | None


class BitSearchRecord(FlipPath):
    original: Rates
    baseline: float
    start: Rates
    constant_guess: float
    candidates: int
    strongest: list[FlipRecord]
    fewest: int | None
    greedy: list[Rates]
    tensors: list[TensorRecord]


class SpareBits(TypedDict):
    parameters: int
    low_bits: int
    bits: int
    lossless_low_bits: int
    lossless_bits: int
    draws: int
    baseline: float
    worst: list[float]


class RandomFaults(TypedDict):
    rate: float
    trials: int
    expected_flips: float
    mean: float
    range: list[float]
    harmful: int
    harmful_interval: list[float]


class SensitiveEntry(ParameterPlace):
    index: int
    change: list[float]
    steady: bool
    flipped: bool


class MatrixSensitivity(TypedDict):
    tensor: str
    rows: int
    levels: list[float]
    entries: list[SensitiveEntry]


class BitflipModel(TypedDict):
    description: str
    notes: list[str]
    # Whether `redan protect` wrote its file. The search flips bits as if nothing repaired them.
    protected: NotRequired[bool]


class BitflipData(TypedDict):
    source: str
    malicious: int
    benign: int
    unscored: int
    notes: list[str]


class BitflipRecord(BitSearchRecord):
    format: int
    kind: Literal["bitflip"]
    storage: Storage
    aim: Aim
    sign_bit: bool
    beam: int
    seed: int
    options: list[str]
    threshold: float
    threshold_from: ThresholdOrigin
    layout: TensorLayout
    exhaustive: bool
    model: BitflipModel
    data: BitflipData
    digests: dict[str, str | None]
    versions: dict[str, str]
    held_out: HeldOutFlips | None
    steps: list[FlipRecord]
    by_tensor: dict[str, FlipPath] | None
    sweep: list[float] | None
    capacity: SpareBits | None
    random: list[RandomFaults]
    sensitivity: NotRequired[list[MatrixSensitivity]]
    inputs: RunInputs
