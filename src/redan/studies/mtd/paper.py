"""What the paper reports, table by table, and where this study departs from it.

The figures are those in the paper's running text. Triples are for DREBIN, SLEIPNIR and AndroZoo.
"""

from dataclasses import dataclass

TITLE = "Effectiveness of Moving Target Defenses for Adversarial Attacks in ML-based Malware Detection"


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str
    # What the paper found. Empty where it has no such experiment.
    paper: str = ""
    # Whether the values are shares, shown as percentages.
    shares: bool = True
    # Whether a last row gives the mean over the defenses, as the paper's text does.
    averaged: bool = False


_TRAFFIC = "1,000 queries, of which the share q are gray-box transfer examples and the rest half benign."
_QUERY = "Detected malware that got one benign verdict within the limit of queries."
SECTIONS = {
    "ranking": Section(
        "Every defense against full access",
        "At most 1% false positives on the same held-out benign rows, and a budget of 5. Shares are of all "
        "audited malware. Unbroken: detected, and no edits found that pass at least half the time. "
        "Proven: no edits pass on any draw.",
    ),
    "labels": Section(
        "Every defense against labels only",
        "The same defenses, and the detected malware evaded with 25 queries a row: by Redan's attack, and by "
        "the paper's two query attacks. All three are granted the defender's benign training rows.",
        averaged=True,
    ),
    "clean": Section(
        "Clean test rows",
        "From here on, each defense runs at its own thresholds and edits have no budget, as in the paper.",
        "accuracy above 90 for every moving target; DeepMTD's AUC is moderate.",
    ),
    "black": Section(
        "Black-box transfer",
        "The paper's rate is over the examples that evade the substitutes. Ours is over all detected "
        "malware: a row counts if any of its examples passes at least half the time. Diverse has Θ 0.75.",
        "the mean over strategies is 56, 12.9 and 50.3. Diverse peaks at 96.3, 42.3 and 96.1, and is "
        "above 65 for most defenses on DREBIN and AndroZoo, where the baselines get about 50.",
        averaged=True,
    ),
    "theta": Section(
        "Black-box transfer against Θ",
        "Θ is the share of the four substitutes that an example must evade to count in the paper's rate.",
        "0.75 gives the highest rate of the strategies that it plots.",
        averaged=True,
    ),
    "size": Section(
        "Black-box transfer against the synthetic set's size",
        "The rows that the target labels for the substitutes.",
        "about 40 with two rows on DREBIN and AndroZoo, rising to 90 or more; at most 53 on SLEIPNIR.",
        averaged=True,
    ),
    "gray": Section(
        "Gray-box transfer",
        "The substitutes learn from the defender's training rows.",
        "at Θ 0.75, above 55 for the moving targets on DREBIN, and mostly above 80 on AndroZoo.",
        averaged=True,
    ),
    "training": Section(
        "Gray-box transfer with less training data",
        "The share of the training rows that the substitutes learn from.",
        "on DREBIN the rate falls from 25% to 75% of the data, then rises; on SLEIPNIR 25% does best.",
        averaged=True,
    ),
    "universal": Section(
        "Universal perturbations",
        "Reused: gray-box examples whose exact edits serve two rows. Optimised: one set of 10 flips for all.",
        "reused sets average 20, 4.7 and 3.3, and peak at 77, 21 and 14.1. It optimises none.",
        averaged=True,
    ),
    "query-black": Section(
        "Black-box query attack",
        _QUERY,
        "the mean over defenses and limits is 72, 69 and 90.3, and the peak 99, 91 and 100.",
        averaged=True,
    ),
    "query-gray": Section(
        "Gray-box query attack",
        _QUERY,
        "the mean over defenses and limits is 84.6, 91 and 79.6, and the peak 99, 94 and 100.",
        averaged=True,
    ),
    "queries": Section(
        "Queries to an evasion",
        "The mean over the rows evaded within each limit.",
        "black-box, under 100, 150 and 100 for most defenses; gray-box, under 80 on DREBIN.",
        shares=False,
    ),
    "features": Section(
        "Fewer features",
        "The gray-box query attack on a plain network, with features chosen by chi-squared and with all.",
        "100 with 500 features; with all, 98.6 on DREBIN and 99.5 on SLEIPNIR.",
    ),
    "repeat": Section(
        "Repeat evasion",
        "The chance that an example which passed once passes again.",
        "100 for all but StratDef, which has 95, 53 and 65.4 (transfer) and 100, 53.9 and 53.5 (query).",
    ),
    "accuracy": Section(
        "Accuracy against attack intensity", _TRAFFIC, "veto voting and Morphence keep good accuracy."
    ),
    "F1": Section("F1 against attack intensity", _TRAFFIC),
    "AUC": Section("AUC against attack intensity", _TRAFFIC),
    "false positives": Section(
        "False positives against attack intensity",
        _TRAFFIC,
        "veto voting has far more than most, at every q.",
    ),
    "fingerprint": Section(
        "Fingerprints",
        "The share of seeds in which 10,000 queries about rows at the boundary showed each nature.",
        "DeepMTD, MTDeep and voting are static, Morphence is hybrid, and StratDef is dynamic.",
    ),
    "period": Section(
        "Query budgets found", "Morphence's is 1,000.", "at most 1,000 for Morphence.", shares=False
    ),
}

DIFFERENCES = (
    "Drebin-215 and DefenseDroid are not the paper's data. Drebin-215 has DREBIN's malware, in 215 features "
    "in place of 58,975, so the paper's figures show a trend to compare with and no target.",
    "Repeated rows, and rows under both labels, are removed before splitting. Missing cells are 0.",
    "All test malware outside the synthetic set's 64% can be attacked, where the paper keeps a fifth.",
    "The defenses read the 768 most telling features. Students have layers of 64 and 32 units, and StratDef "
    "chooses among 12 models: four families, with 0, 10 and 25% of adversarial examples.",
    "A game often picks one member, which makes MTDeep or StratDef static. The paper saw that for MTDeep "
    "alone, so a uniform StratDef is added to its tables.",
    "DeepMTD is never idle, so it keeps its students. A disagreement among them counts as a flag.",
    "Morphence's students get noise, as in its authors' code, and three prebuilt generations take turns.",
    "Repeat evasion is the exact chance over draws and generations, where the paper makes 100 queries in a "
    "row. Those fall within one turn of Morphence, which therefore always has 100 there.",
    "Query attacks start from detected malware only, and a tie in majority voting is a flag.",
    "The ranking sets thresholds on the held-out benign rows that it reports on, those left out by balancing "
    "included, so that the rates are equal.",
)
