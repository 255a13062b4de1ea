"""Each module has a function `cases`."""
