"""Port-scan detection: a detector for connection logs, and the simulated scanners that judge it.

| job | modules |
|---|---|
| connection records | `records`; from a sensor, `logs`; simulated, `probes` and `traffic` |
| detecting | `features`, `detection`, `detector`, and `watch` for alerts |
| fitting a detector | `training` |
| simulating a scan | `network`, `moves`, `scans`, and `environment` for Gymnasium |
| attacking a detector | `agents`, `scanners`, `evaluation`; with real packets, `lab` |
"""
