"""The attacks with limited access, by name. Each is imported only when it runs."""

from redan.attacks.meter import Claims, Grant, Meter

# Each published attack, and the access that it has.
PUBLISHED = {
    "query-black": "labels",
    "query-gray": "labels",
    "transfer-black": "transfer",
    "transfer-gray": "transfer",
    "single-dnn": "transfer",
    "ensemble-dnn": "transfer",
    "uap": "transfer",
    "uap-optimised": "transfer",
}
# Redan's own attack for each access.
OWN = {"labels": "label-search", "scores": "metered-score-search", "transfer": "substitute-search"}


def run_attack(name: str, meter: Meter, grant: Grant) -> Claims:
    """Run one of PUBLISHED, or one of the values of OWN."""
    if not meter.X.shape[0] or not grant.threat.free.any():
        return Claims.joined()
    if name in ("query-black", "query-gray"):
        from redan.attacks.query import query_attack

        return query_attack(meter, grant, gray=name == "query-gray")
    if name in ("uap", "uap-optimised"):
        from redan.attacks.universal import universal_attack

        return universal_attack(meter, grant, optimise=name == "uap-optimised")
    if name in PUBLISHED:
        from redan.attacks.transfer import Transfer, transfer_attack

        baselines = {
            "single-dnn": Transfer(strategy="single-dnn"),
            "ensemble-dnn": Transfer(strategy="ensemble-dnn"),
        }
        return transfer_attack(meter, grant, baselines.get(name, Transfer(gray=name == "transfer-gray")))
    if name == OWN["transfer"]:
        from redan.attacks.rehearsal import rehearsed_attack

        return rehearsed_attack(meter, grant)
    from redan.attacks.campaign import adaptive_attack

    return adaptive_attack(meter, grant)
