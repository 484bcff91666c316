"""Stateless parsers of the payload that reports may name: DNS, TLS, HTTP/1 and ICMP errors."""
