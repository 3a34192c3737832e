"""A property test of the premises of a proof: that Redan audits the user's own model on the user's own rows.

Each seed draws one set-up of synthetic data: a model library, a wrapper, a container, a cell type and some
awkward cells. The audit is compared with brute force through the model's own `predict`. To run many:

    PYTHONPATH=tests python -m premises --first 0 --count 5000 --jobs 2
"""
