"""The states of a sender."""

# The sender's activity during one `SenderInterval`.
SENDING = 0
AWAITING_TIMER = 1
AWAITING_WINDOW = 2
AWAITING_DELAYED_ACK = 3
AWAITING_PEER = 4
AWAITING_APPLICATION = 5
RECEIVING = 6  # the peer is sending
CONNECTING = 7
AWAITING_LOST_ACK = 8  # a timer runs, although the whole message has arrived

# Congestion states, as in Linux's `tcp_ca_state`.
CA_OPEN = 0
CA_RECOVERY = 1
CA_LOSS = 2
