"""`robench doctor`: a device's results against the CPU's, and its speed."""
