"""The Ray Serve graph, its HTTP routes and the command line."""
