"""Faster forms of operators for the calibration pass on a CPU. No output file contains them."""
