"""Lists, opens and commits files, and keeps the scratch folder. No other code knows where bytes live."""
