"""`dasktrain export`: a model in a folder that its reader can use without dasktrain."""
