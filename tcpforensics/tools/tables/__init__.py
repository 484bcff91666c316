"""`tables`: the tables that courses ask for, from the headers and times that Wireshark shows."""
