"""The sources of a script's scores, and the reports that are made from them."""
