"""Those who ask for admission: the RQ classes here, and a folder for each process."""
