"""Attacks that learn from the target's answers: a published one, and Redan's adaptive one."""

from redan.attacks.query.transplant import ATTACKS, query_attack

__all__ = ["ATTACKS", "query_attack"]
