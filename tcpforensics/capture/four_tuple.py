"""The addresses and ports of one direction as a hashable value, for work that is not done on every packet."""

type Endpoint = tuple[int, int, int]  # high and low half of the address, and the port
type FourTuple = tuple[bool, Endpoint, Endpoint]  # whether it is IPv6, the source, the destination


def reverse_tuple(four_tuple: FourTuple) -> FourTuple:
    return four_tuple[0], four_tuple[2], four_tuple[1]
