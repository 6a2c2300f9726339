"""Reading of the CSV and xlsx files that users write: designs, logged data and time series."""
