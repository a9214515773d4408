"""Reading, checking and converting data sets."""
