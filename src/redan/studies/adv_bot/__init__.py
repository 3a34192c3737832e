"""The study adv-bot: the attack and the filter of "Adv-Bot: Realistic Adversarial Botnet Attacks"."""

from redan.studies.adv_bot.experiments import run
from redan.studies.adv_bot.view import document

__all__ = ["document", "run"]
