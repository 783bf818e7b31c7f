"""Which plan runs a problem: races between candidates, their budget, and the cache of winners."""
