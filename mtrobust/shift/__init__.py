"""Learning a cost from the way in which inputs shift."""
