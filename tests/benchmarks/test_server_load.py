import gzip

from benchmarks import pcap, stress
from benchmarks.server_load import generate_server_load


def test_copies_have_distinct_clients_one_server_and_valid_checksums(tmp_path):
    source = list(stress.generate_short_connections(5))
    (tmp_path / "haystack_example-1.pcap.gz").write_bytes(gzip.compress(pcap.encode_capture(source)))
    records = list(generate_server_load(tmp_path, 3 * len(source)))
    headers = [pcap.parse_headers(record.frame) for record in records]
    assert len(records) == 3 * len(source)
    assert [record.micros for record in records] == sorted(record.micros for record in records)
    assert {header.source for header in headers if header.ports[0] == 80} == {stress.SERVER.to_bytes(4)}
    clients = {header.source for header in headers if header.ports[1] == 80}
    assert len(clients) == 15
    assert clients == {header.destination for header in headers if header.ports[0] == 80}
    assert all(pcap.update_ip_checksum(bytearray(record.frame)) == record.frame for record in records)
