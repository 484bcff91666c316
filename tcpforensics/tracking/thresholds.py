"""Thresholds that the analysis, the graphs and the grader share with the tracker."""

DUPACK_THRESHOLD = 3  # RFC 5681 §3.2
MIN_DELAYED_ACK_S = 0.025  # below the shortest common delayed-ACK timeout (Linux's 40 ms), above path jitter
