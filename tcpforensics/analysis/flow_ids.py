"""A flow ID is twice the stream number, plus 1 for the direction captured second. Scalars and arrays are accepted."""

lazy from numpy import ndarray


def get_stream[T: (int, ndarray)](flow_id: T) -> T:
    stream: T = flow_id // 2
    return stream


def get_reverse_id[T: (int, ndarray)](flow_id: T) -> T:
    return flow_id ^ 1


def is_second_direction(flow_id: int) -> bool:
    return flow_id % 2 == 1
