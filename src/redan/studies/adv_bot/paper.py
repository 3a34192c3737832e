"""What the paper reports, table by table, and where this study departs from it.

The figures are those in the paper's running text. Pairs are for CTU-13, then CSE-CIC-IDS2018.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

TITLE = "Adv-Bot: Realistic Adversarial Botnet Attacks against Network Intrusion Detection Systems"


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str
    # For some rows, the paper's figure on its two data sets.
    paper: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # Whether the values are shares, shown as percentages.
    shares: bool = True


def _both(text: str) -> tuple[str, str]:
    return text, text


SECTIONS = {
    "clean": Section(
        "Clean flows",
        "Each side's models on its own test flows, in percent.",
        {f"attacker's {name}": ("above 96", "100") for name in ("MLP", "RF", "KNN")}
        | {f"defender's {name}": ("within 1 of the attacker's", "100") for name in ("MLP", "KNN")}
        | {"defender's RF": _both("100")},
    ),
    "transfer": Section(
        "Transfer",
        "Percent of the flows that evade a surrogate which each model still detects. The attacker's own "
        "models share their data; the defender's have other data, with the attacker's settings or with "
        "other ones.",
        {
            "own models: made on MLP": ("", "0, 0, 0"),
            "own models: made on RF": ("Neris: 34, 0, 22", "0 on RF, about 50 on others"),
            "own models: made on KNN": ("", "0 on KNN, about 50 on others"),
            "other data: made on RF": ("", "about 1 on RF"),
            "other data: made on KNN": ("", "about 3 on KNN"),
            "other data and settings: made on RF": ("Neris: 41, 19, 23", ""),
        },
    ),
    "averages": Section(
        "Transfer on average",
        "Percent still detected. The paper averages all nine pairs, which counts the attacked model itself.",
        {
            "own models": ("Neris 15.8, Rbot 5.3, Virut 22.2", "21.9"),
            "other data and settings": ("Neris 23.0, Rbot 8.1, Virut 37.8", "22.4"),
        },
    ),
    "classes": Section(
        "By botnet or attack",
        "Percent still detected: over all nine pairs of models, then by the defender's MLP.",
        {
            "Neris": _both("15.8 own, 23.0 defender's"),
            "Rbot": _both("5.3 own, 8.1 defender's"),
            "Virut": _both("22.2 own, 37.8 defender's"),
            "Bot": _both("Zeus and Ares: 21.9 own, 22.4 defender's"),
            "Botnet": ("", "Zeus and Ares: 21.9 own, 22.4 defender's"),
        },
    ),
    "size": Section(
        "Size and time of the perturbations",
        "By surrogate: the share of its flagged flows evaded, and the change in seconds, packets and bytes.",
        {"MLP": _both("slowest"), "KNN": _both("fastest")},
        shares=False,
    ),
    "walks": Section(
        "The two steps",
        "Against the attacker's MLP: percent of flagged flows evaded, and of those, caught by the defender.",
        {"mean ratio (Eq. 5)": _both("similar to Eq. 6")},
    ),
    "filter": Section(
        "The filter",
        "Telling the attacker's flows from as many clean ones, in percent. The baseline is adversarial "
        "training detection.",
        {
            "modifiable": ("above 96", "above 99"),
            "dependent": ("above 96", "above 99"),
            "fixed": _both("about 70"),
            "fusion (Eq. 7)": ("97; recall 93.4 over both sets", "100; recall 93.4 over both sets"),
            "baseline": _both("recall 92.6 over both sets"),
        },
    ),
    "protection": Section(
        "Detection with and without the defense",
        "Percent of the attacker's flows stopped by the defender's MLP and what stands in front of it.",
        {"none": _both("24.8, also given as 21.3"), "fusion (Eq. 7)": _both("96.9")},
    ),
    "knowing": Section(
        "An attacker who knows the defense",
        "Not in the paper. The whole pipeline is audited on the defender's test flows, by Adv-Bot and by "
        "Redan's search. The attacker only adds: at most 20 s, 20 packets and 2,000 bytes each way, a cost "
        "of 20.",
        shares=False,
    ),
}

DIFFERENCES = (
    "Data: the paper has Neris, Rbot and Virut from CTU-13, and Zeus and Ares from CSE-CIC-IDS2018, with "
    "over 32,000 flows a side. Each section names what was used here. Attacks other than botnets are an "
    "addition.",
    "CTU-13's background traffic is unlabelled, and is left out. Its normal flows are the benign class.",
    "The paper starts from data cleaned by others. Here flows with a factor above their class's 99th "
    "percentile are the outliers, and equal flows are removed before splitting. As in the paper, the split "
    "is random, not by host or time, which flatters the clean figures.",
    "The text at hand lacks the paper's tables and equations. The fixed features (port classes, and type of "
    "service where it is recorded), the models' settings, c = 0.01 and 100 steps are choices made here. "
    "Each step starts from the original flow, unless a row says cumulative.",
    "The projection caps factors at the attacker's training flows, where the paper uses the test set. It "
    "also keeps counts whole, and bytes a packet within the range seen.",
    "Transfer counts only flows that the surrogate flagged and the attack then got past it.",
    "The filter learns from the defender's own runs of the attack, and is tested on the attacker's flows. "
    "Its networks (32-16) scale their inputs as `redan train` does, and its weights are held-out detection "
    "rates.",
    "Dempster-Shafer fusion and the attacker who knows the defense are additions.",
)
