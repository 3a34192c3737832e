"""The largest input that Redan accepts. Each limit is far above real use and bounds a refusal's cost."""

from dataclasses import dataclass

from redan.core.errors import InputError

GIB = 2**30
# What a budget of `inf` becomes. It is finite, so that JSON can hold it, and so that "no evasion found",
# whose cost is infinite, stays above it. The dearest price times the largest float32 is far below it.
UNLIMITED = 1e100


@dataclass(frozen=True)
class Limit:
    """The `most` of some `unit` that an input may have, and the sentence that says what to do past it."""

    most: int
    unit: str
    remedy: str

    def check(self, amount: int, source: object) -> None:
        """Refuse `source` if it has more than the limit allows."""
        if amount > self.most:
            raise InputError(f"{source} has more than the limit of {self.most:,} {self.unit}. {self.remedy}")


DATA_BYTES = Limit(64 * GIB, "bytes", "Split it, or audit a sample.")
UNPACKED_BYTES = Limit(8 * GIB, "bytes once decompressed", "Decompress it yourself, or split it.")
COLUMNS = Limit(5_000_000, "columns", "Keep only the columns that the model uses.")
MODEL_BYTES = Limit(4 * GIB, "bytes", "Check that it is the model file.")
SAVED_OBJECTS = Limit(5_000_000, "objects", "Audit a smaller model.")
TREES = Limit(200_000, "trees", "Audit a smaller model.")
TREE_DEPTH = Limit(5_000, "levels in one tree", "Audit a shallower model.")
KERNEL_ROWS = Limit(100_000, "rows for an RBF SVM", "Train on a sample, or choose the kind nystrom.")
DAMAGED_BLOCKS = Limit(8_192, "damaged blocks of 4 KiB", "Restore it from a copy.")
CLASSES = Limit(10_000, "classes", "Audit a model with fewer.")
NESTING = Limit(64, "levels of nesting", "Flatten it.")
FORMULA = Limit(100_000, "operations, with its terms written out", "Make some of its terms derived columns.")
RULES_BYTES = Limit(64 * 2**20, "bytes", "Use `match` patterns in place of long lists of names.")
EXPANSION = Limit(900, "bytes unpacked for each packed byte", "If it is real data, decompress it yourself.")
LINE_BYTES = Limit(128 * 2**20, "bytes in one line", "Check that it is a data file with one row a line.")
ANSWER_BYTES = Limit(64 * 2**20, "bytes", "Check that the address is a detection service.")
KEYS_BYTES = Limit(2**20, "bytes", "Check that it is the file of API keys.")
FAULT_CELLS = Limit(2**28, "cells to hold for a bit search", "Take a sample of rows with --limit.")
FAULT_BITS = Limit(2**26, "bits to search", "Search fewer tensors with --tensor, or in int8.")
CONNECTIONS = Limit(50_000_000, "connections", "Train on fewer days.")
DENSE_CELLS = Limit(2**32, "cells", "Split it, or store it sparse, as NPZ or svmlight.")
KNOWN_ROWS = Limit(1_000_000, "rows", "Preload the latest, or one of each family.")
