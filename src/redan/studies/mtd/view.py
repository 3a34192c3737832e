"""The report of the study mtd, of the paper "Effectiveness of Moving Target Defenses"."""

from redan.core.text import percent
from redan.report.document import Document, Facts, Section
from redan.studies.harness import Rows
from redan.studies.mtd.experiments import BUDGET, HARDENED, PAPER, UNDEFENDED, AppSetResult, MtdResult
from redan.studies.view import seed_mean, seeds_fact, share_bars, study_document, table_blocks


def document(result: MtdResult) -> Document:
    """Its first screen is about the first data set."""
    first = result["data"][0]
    ranking = _best_first(first["tables"]["ranking"])
    best = next(name for name in ranking if name not in (HARDENED, UNDEFENDED))
    unbroken = seed_mean(ranking[best]["unbroken"]) or 0
    proven = seed_mean(ranking[HARDENED]["proven"]) or 0
    verdict = (
        f"On {first['name']}, against an attacker who knows it and spends {BUDGET:g}, the best of the "
        f"paper's defenses ({best}) keeps at most {percent(unbroken)} of the malware caught. "
        f"Redan's hardened model is proven to keep {percent(proven)}."
    )
    facts = [
        (
            "Defenses",
            "A moving target changes the model that answers, so that an evasion may not work twice.",
        ),
        ("Ranking", PAPER.tables["ranking"].explanation),
        ("Data", ", ".join(f"{d['name']} ({d['rows']['audited']:,} audited a seed)" for d in result["data"])),
        seeds_fact(result),
        ("Tables", "Shares are in percent. The paper's triples are for DREBIN, SLEIPNIR and AndroZoo."),
    ]
    chart = share_bars(
        ranking, {"unbroken": "unbroken"}, "Malware caught, with no evasion found", first["name"]
    )
    sections = [*map(_app_set_section, result["data"])]
    return study_document(result, verdict, [Facts(facts), chart], sections)


def _app_set_section(data: AppSetResult) -> Section:
    rows = data["rows"]
    about = (
        f"{data['features']:,} features, under {data['rules']}. Balanced rows: {rows['train']:,} to train, "
        f"{rows['validation']:,} to validate and {rows['test']:,} to test. Of the test rows, "
        f"{rows['synthetic']:,} serve the black-box attacker, {rows['victims']:,} are attacked as in the "
        f"paper, and {rows['audited']:,} are audited."
    )
    figures = data["tables"] | {"ranking": _best_first(data["tables"]["ranking"])}
    tables = [
        Section(table.title, table_blocks(table, figures.get(key, {}))) for key, table in PAPER.tables.items()
    ]
    return Section(data["name"], [about, *tables])


def _best_first(ranking: Rows) -> Rows:
    def merit(row: str) -> list[float]:
        return [seed_mean(ranking[row][column]) or 0 for column in ("unbroken", "proven", "detected")]

    return {row: ranking[row] for row in sorted(ranking, key=merit, reverse=True)}
