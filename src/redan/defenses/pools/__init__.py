"""Moving-target and voting defenses: how each one's members are trained, chosen and given their tickets."""
