"""One trainer for each way of turning captions into an update."""
