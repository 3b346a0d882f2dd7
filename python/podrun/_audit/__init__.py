"""`--audit`: computes some micro-batches again on another instance, to find a faulty device."""
