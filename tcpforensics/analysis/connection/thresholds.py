"""Thresholds that several detectors share. Those that decide on an alarm are in `rules/conclusions`."""

MIN_EXPIRY_IDLE_S = 20.0  # the shortest idle timeouts in use on firewalls and load balancers are about 30 s
MIN_TRANSFER_BYTES = 20_000  # about an initial window; less is a message, whose rate says nothing
MIN_HANG_S = 3.0  # of a request that is still open at the end of the capture
