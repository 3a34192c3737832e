"""From alarms to what an analyst gets: settings, alerts and their updates, and their delivery."""
