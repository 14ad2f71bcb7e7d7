"""What train.py leaves to others: the flags' values, the hardware, the run's folder, and tables of runs."""
