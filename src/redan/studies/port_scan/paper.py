"""What the paper reports, and where this study differs from it."""

from typing import NamedTuple

TITLE = "Adversarial RL for Port-Scan Evasion: Attacker Feature Visibility in Edge-Deployed IDS"

DIFFERENCES = (
    "Traffic for training and attack is simulated. The paper trains on TON_IoT and probes a Raspberry Pi.",
    "Only a summary of the paper was at hand. The 154 features, the payload sizes, the networks' shapes and "
    "most of the DQN's settings are Redan's own choices within what it states.",
    "A target's ports are 10% open, 70% closed and 20% filtered, and the windows start each episode empty.",
    "Every agent runs on every seed. The paper has one seed for the bandit, Double DQN and transfer.",
)


class Part(NamedTuple):
    title: str
    explanation: str
    # The paper's figure for each row, or one sentence for the table.
    paper: dict[str, str] | str = ""


_LATE = "Percent of the probes in the last 50 episodes, of which 5% are still random. Delays are in seconds."
_MLP, _FIRST_CNN, _FIRST_MLP = "96.3 to 98.3", "79.8 to 90.9", "95.8 to 97.7"
_BOXES = ("black", "gray", "white")
PARTS = {
    "detectors": Part(
        "The detectors",
        "F1 and detection of plain scans in percent; false alarms per host and day. A random split puts "
        "overlapping windows on both sides, so the agents face the detectors that were split by time.",
        "live detection of 91.1 to 99.8%, and models of 52.8 kB to 14.5 MB. It does not count false alarms.",
    ),
    "evasion": Part(
        "DQN's evasion, by detector and visibility",
        _LATE,
        {
            "XGBoost, black": "92.9 ± 2.8",
            "XGBoost, gray": "61.9 ± 19.0",
            "XGBoost, white": "76.9",
            "1D-CNN, white": "98.1 ± 0.4",
        }
        | {f"MLP, {box}": _MLP for box in _BOXES},
    ),
    "ports": Part(
        "Ports resolved before the first alarm",
        "Frozen policies with no random moves, from one source, on new targets: in episodes of 20 probes and "
        "in scans of 1,000. The planner has the paper's moves; against the hardened detector it also has "
        "waits of a minute, whole connections and cover. Ports an hour are up to the alarm.",
    ),
    "learners": Part(
        "The bandit, and Double DQN with gray-box visibility",
        _LATE,
        {
            "XGBoost, Bandit": "97.4",
            "1D-CNN, Bandit": "99.8",
            "MLP, Bandit": "98.1",
            "XGBoost, Double DQN": "46.2",
        },
    ),
    "weights": Part(
        "The weight of delay in the reward",
        f"Black-box DQN against XGBoost, in shorter runs. {_LATE}",
        "comparable final evasion; weights 1 and 2 converge faster and more steadily than 0.5.",
    ),
    "first": Part(
        "First evasion",
        "The percentage of all episodes whose first probe passed, and the mean place of the first to pass.",
        {"XGBoost, black": "83.2; 1.32", "XGBoost, gray": "46.4; 2.72", "XGBoost, white": "16.9; 2.33"}
        | {f"1D-CNN, {box}": _FIRST_CNN for box in _BOXES}
        | {f"MLP, {box}": _FIRST_MLP for box in _BOXES},
    ),
    "strategies": Part(
        "Learned strategies",
        "Percent of the probes in the last 50 episodes.",
        {f"{model}, black": "SYN" for model in ("XGBoost", "1D-CNN", "MLP")}
        | {"XGBoost, gray": "SYN-ACK 73", "XGBoost, white": "SYN-ACK 61", "1D-CNN, white": "SYN-ACK 72"}
        | {"MLP, gray": "SYN-ACK", "MLP, white": "SYN", "XGBoost, Double DQN": "SYN-ACK 36.5"}
        | {"XGBoost, Bandit": "NULL", "1D-CNN, Bandit": "SYN-ACK", "MLP, Bandit": "NULL"},
    ),
    "agreement": Part(
        "Agreement between strategies",
        "Percent of the last 50 episodes' steps at which agents with one seed made the same move against "
        "two detectors. The seed alone makes their random moves, 5% of all, agree.",
        {"black": "largely shared", "gray": "10 to 12", "Bandit": "8.5"},
    ),
    "transfer": Part(
        "Transfer",
        "Percent of a frozen policy's probes that pass each detector. A gray box gets the target's top 20.",
        "XGBoost's policies pass 1D-CNN at 99.8, 99.8 and 96.8%. Against XGBoost, 1D-CNN's white-box policy "
        "gets 65.0% and the MLP's gray-box policy 0.4%.",
    ),
    "real": Part(
        "Real traffic",
        "Sources with an alarm from the XGBoost that was trained on simulated traffic. These logs hold real "
        "scans and unverified traffic, so an alarm need not be false.",
    ),
}
