# cython: language_level=3
"""The optional loss recovery features of one sender, as its own packets confirm or refute them."""

from tcpforensics.common.native import Native


class SenderTraits(Native):
    has_rack: bool  # it repaired a lost retransmission without a timeout (RFC 8985 §6.2)
    lacks_rack: bool  # it left a SACKed loss unrepaired for longer than RACK would
    has_tail_probes: bool  # RFC 8985 §7
    has_undo: bool  # it sent new data once a timeout had proved spurious (RFC 4015, RFC 5682)
    lacks_undo: bool  # it continued a recovery that had proved spurious
    has_short_rto: bool  # a timer expired well before the 1 s of RFC 6298 §2.4
    has_rfc_rto: bool  # a timer lasted exactly that 1 s, or its sum over several backoffs
    lacks_options: bool  # it offered neither SACK nor timestamps, as small embedded stacks do

    def is_basic(self) -> bool:
        """Return whether the sender has shown that it lacks a feature of RFC 8985 or RFC 5682, and none that it has."""
        if self.has_rack or self.has_tail_probes:
            return False
        return self.has_rfc_rto or self.lacks_rack or self.lacks_undo or self.lacks_options
