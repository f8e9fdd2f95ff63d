"""The example table, and the files and data sets that it is read from."""
