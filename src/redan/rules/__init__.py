"""What an attacker may change, and at what price."""
