from tiga.paging.planning.tuning import tuning


def tune(**thresholds):
    """Plan with other thresholds until the test ends, so that small data takes large data's way."""
    tuning.set(tuning.get()._replace(**thresholds))
