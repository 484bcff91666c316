"""Reads a packet capture and says why TCP was slow or failed.

import tcpforensics
result = tcpforensics.analyze("capture.pcap")
result.flows, result.events, result.series(), result.plot("cwnd")
"""

from tcpforensics.common.installation import install_importer
lazy from tcpforensics.api import Analysis, analyze  # loads pandas, which the command line does not need
lazy from tcpforensics.errors import InputError

install_importer()

__all__ = ["Analysis", "InputError", "analyze"]
__version__ = "0.1.0"
