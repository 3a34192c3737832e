"""The simulated port scanners that judge a detector: a planner, and reinforcement-learning agents."""
