"""The report of the study adv-bot, of the paper "Adv-Bot: Realistic Adversarial Botnet Attacks"."""

from redan.core.text import percent
from redan.report.document import Block, Document, Facts, Section
from redan.studies.adv_bot.experiments import FUSION, PAPER, AdvBotResult, FlowSetResult
from redan.studies.view import seed_mean, seeds_fact, share_bars, study_document, table_blocks

# The paper's data set in each layout, as the heading of its figures.
_PAPER_HEADINGS = {"argus": "paper, CTU-13", "cicflowmeter": "paper, CSE-CIC-IDS2018"}
_NO_DEFENSE = "No figures: the attack got too few flows past the defender's models to train a defense."


def document(result: AdvBotResult) -> Document:
    """Its first screen is about the first data set that has a defense."""
    audited = result["size"]["audited"]
    facts = [
        ("Attack", "Adv-Bot stretches a botnet's flows until a detector passes them."),
        ("Defense", "The paper's filter learns to spot such flows, and stands in front of the detector."),
        ("Data", "; ".join(data["name"] for data in result["data"])),
        seeds_fact(result),
    ]
    lead: list[Block] = [Facts(facts)]
    verdict = "The attack got too few flows past the detectors to train the paper's defense."
    if data := next((data for data in result["data"] if "knowing" in data["tables"]), None):
        knowing = data["tables"]["knowing"]
        stopped = seed_mean(data["tables"]["protection"][FUSION]["all"])
        evaded, alarms = (seed_mean(knowing[FUSION][key]) or 0 for key in ("evaded, %", "false positives, %"))
        verdict = (
            "The detector and the paper's filter stop "
            f"{'none' if stopped is None else percent(stopped)} of the paper's attack, at "
            f"{percent(alarms, 100)} false positives. An attacker who knows the filter gets "
            f"{percent(evaded, 100)} of the flows past them ({data['name']})."
        )
        legend = {"Adv-Bot evades, %": "by Adv-Bot", "evaded, %": "by Redan's search"}
        caption = f"Up to {audited} flows a seed. Both attackers know the defense."
        lead.append(share_bars(knowing, legend, "Malicious flows evaded, by defense", caption, whole=100))
    sections = [_flow_set_section(data, audited) for data in result["data"]]
    return study_document(result, verdict, lead, sections)


def _flow_set_section(data: FlowSetResult, audited: int) -> Section:
    counts = ", ".join(f"{name} {count:,}" for name, count in data["flows"].items())
    about = (
        f"Distinct TCP flows: {counts}. Each side has {data['flows_a_side']:,}, half of them malicious. "
        f"{data['attacked']:,} are attacked and up to {audited} audited for each seed."
    )
    heading = _PAPER_HEADINGS[data["layout"]] if data["botnet"] else ""
    tables = [
        Section(table.title, table_blocks(table, data["tables"].get(key, {}), heading, empty=_NO_DEFENSE))
        for key, table in PAPER.tables.items()
    ]
    return Section(data["name"], [about, *tables])
