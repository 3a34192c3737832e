"""A detector behind HTTP: `redan serve`.

A request passes through `listener` (the connection), `app` (routes), `auth` and `rate_limit`, `rows` (JSON
to features), `batcher` and `served_model`. `worker` holds what these share within a process, and
`redis_link` shares it with other workers. `server` runs the workers.
"""
