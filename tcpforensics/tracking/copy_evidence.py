"""What the copies of a connection's packets show: its translations, and drops inside the capturing host."""

from collections import Counter


class CopyEvidence:
    def __init__(self) -> None:
        self.translated_fields: set[str] = set()
        self.drop_counts: Counter[tuple[bool, str, str]] = Counter()  # by (is first flow, interface, next interface)

    def get_drops(self, is_first: bool) -> list[tuple[int, str, str]]:
        """Return one flow's (packet count, last interface to see them, next interface), largest first."""
        return [(count, key[1], key[2]) for key, count in self.drop_counts.most_common() if key[0] == is_first]
