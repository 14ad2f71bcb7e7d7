"""Each data set's download and conversion, into the files that data.py reads."""
