"""All that dasktrain's processes say to each other, and the names that they must agree on."""
