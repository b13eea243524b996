"""Wide & Deep (Cheng et al., 2016), as upstream trains it on Criteo."""
