"""Run one benchmark, from the repository's root: python -m benchmarks NAME [OPTION...]

$REDAN_DATA names the folder of public data sets. `NAME --help` shows a benchmark's options.
"""

import argparse
import importlib
import os
import sys

# Each is the module of that name, with a `main()` that returns True if one of its checks failed.
BENCHMARKS = {
    "all-commands": "every command and function at two sizes, beside its peer",
    "audit-binary": "audits of 0/1 detectors, against a MILP and FMN-L0",
    "audit-flows": "audits of flow detectors, against Adv-Bot and MOEVA",
    "audit-labels": "the attack on labels alone, against the optimum and published attacks",
    "audit-large": "audits of one and ten million flows",
    "audit-model-kinds": "exact audits of kernel machines, nearest neighbours and ensembles",
    "audit-pipelines": "the share left open behind each preprocessing step, and for each kind of model",
    "audit-networks": "audits of published networks, against CROWN with a MILP and against CAPGD",
    "audit-sequences": "evasions of attention and recurrent networks, against FMN-L0 and CAPGD",
    "audit-scores": "the search on scores alone, against the optimum",
    "audit-trees": "audits of large tree ensembles, against Veritas",
    "audit-wide": "audits of 58,975 columns",
    "bit-search": "a step of the search for bit flips, against evaluating each candidate",
    "csv-reading": "reading large CSV files, against Polars",
    "drafting": "the relations that `redan rules` finds, tested on other rows",
    "first-run": "the first audit of each form, which compiles, against the second",
    "guard-evasion": "evasion and false positives behind the guard",
    "hardening": "what hardened models are proven to detect",
    "model-opening": "opening a LightGBM model of 1.6 million leaves, against LightGBM",
    "protection": "repairs of flipped bits, and their cost",
    "scanners": "scanners against scan detectors",
    "sensors": "the speed of `redan watch` on each sensor's log",
    "serve-soak": "the service through a killed worker and a Redis restart",
    "serve-throughput": "the service's requests a second, against plain FastAPI",
    "training": "training each kind of model on 58,975 columns",
    "watch": "the speed, memory and alarms of `redan watch`",
}
# Libraries read their thread limits on import, so these benchmarks get theirs first.
ONE_THREAD = (
    "audit-flows",
    "audit-labels",
    "audit-pipelines",
    "audit-scores",
    "audit-networks",
    "audit-sequences",
    "audit-trees",
    "guard-evasion",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:20}{subject}" for name, subject in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, metavar="NAME", help="one of those below")
    name = parser.parse_args(sys.argv[1:2]).name
    if name is None:
        parser.print_help()
        return
    if name in ONE_THREAD:
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")
    sys.argv[:2] = [f"{parser.prog} {name}"]
    failed = importlib.import_module(f"benchmarks.{name.replace('-', '_')}").main()
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
