"""The attacks by name. A new one is a module of this package with a list named ATTACKS."""

from redan.attacks.meter import Attack, Claims, Grant, Meter
from redan.core.discovery import discover

# Redan's own attack for each level of access, which runs unless the user names a published one.
OWN_ATTACKS = {"labels": "label-search", "scores": "metered-score-search", "transfer": "substitute-search"}


def named_attacks() -> dict[str, Attack]:
    """Every attack but Redan's own. It imports the whole package, so ask only when the user has named one."""
    return {attack.name: attack for attack in discover("redan.attacks", "ATTACKS")}


def run_attack(name: str, meter: Meter, grant: Grant) -> Claims:
    """Run a published attack with limited access, or one of OWN_ATTACKS."""
    if not meter.X.shape[0] or not grant.threat.free.any():
        return Claims.joined()
    if name not in OWN_ATTACKS.values():
        return named_attacks()[name].run(meter, grant)
    if name == OWN_ATTACKS["transfer"]:
        from redan.attacks.transfer_ensemble import ensemble_attack

        return ensemble_attack(meter, grant)
    from redan.attacks.query.adaptive import adaptive_attack

    return adaptive_attack(meter, grant)
