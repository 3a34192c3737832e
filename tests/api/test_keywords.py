import inspect

import pytest

from redan import api
from redan.api.keywords import as_keywords


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("--budget is -1. Give a cost.", "budget is -1. Give a cost."),
        ("Give --threshold or --fpr.", "Give `threshold` or `fpr`."),
        ("Give --zeros missing or --zeros value.", "Give zeros='missing' or zeros='value'."),
        ("Give --index-base 0.", "Give index_base=0."),
        ("Add --trust-pickle if you made it.", "Add trust_pickle=True if you made it."),
        ("Run `redan harden --fpr`, as --test-out says.", "Run `redan harden --fpr`, as --test-out says."),
        ("The model's column '--label' needs --label.", "The model's column '--label' needs `label`."),
    ],
)
def test_options_become_keywords(message, reworded):
    assert as_keywords(message, inspect.signature(api.audit).parameters) == reworded
