"""What the passes that fit to calibration rows share."""
