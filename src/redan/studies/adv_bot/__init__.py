"""The study adv-bot: the Adv-Bot attack on botnet flows, and the paper's filter against it."""

from redan.studies.adv_bot.experiments import run
from redan.studies.adv_bot.view import document

__all__ = ["document", "run"]
