"""Auditing and hardening a scan detector against simulated scanners, and the reports of both."""
