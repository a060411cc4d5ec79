"""Ranking, top-k, and the driver that they share."""
