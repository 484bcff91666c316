"""Records faults and healthy traffic of real programs in private network namespaces, each with its known answer."""
