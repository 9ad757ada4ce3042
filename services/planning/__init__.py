"""One cost model, fitted to measured steps, and what is worked out from it: the replicas that some
traffic needs, a simulation of a cluster, and the search for a plan. It knows no Ray."""
