"""A deployment in simulated time: the real router and workers, with modelled steps and links."""
