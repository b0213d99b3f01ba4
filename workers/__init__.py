"""Those who ask for admission: the RQ classes, the node agent with its processes, and leases."""
