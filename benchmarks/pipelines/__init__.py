"""The kinds of detector that `audit-pipelines` trains. Each module here lists its own in `KINDS`."""
