"""Count IPv4 addresses, with a partitioner and a sort order of their own. A line begins with its address.

    python examples/ip_addresses.py [INPUT...]
    aiomr run examples/ip_addresses.py:job INPUT... --partitions 4 -o counts

The partitioner looks at part of an octet: the top two bits of the first, which cut the address space into
quarters. Within each partition, addresses are sorted by the second octet ascending, then the third descending.
Octets compare as numbers, so 9 comes before 10.
"""

import ipaddress
import sys

import aiomr

SAMPLE = ["10.10.1.7", "10.9.2.1", "192.168.1.5", "10.9.30.1", "172.16.4.4", "192.168.20.5", "10.9.2.1"]


def addresses(line):
    if fields := line.split():
        yield str(ipaddress.IPv4Address(fields[0])), 1


def octets(address):
    return [int(octet) for octet in address.split(".")]


def by_quarter(address, partitions):
    return (octets(address)[0] >> 6) % partitions


def second_up_third_down(address):
    _, second, third, _ = octets(address)
    return second, aiomr.desc(third)


job = aiomr.Job(addresses, aiomr.Sum(), partitioner=by_quarter, sort_key=second_up_third_down)

if __name__ == "__main__":
    for pair in aiomr.run_sync(job, sys.argv[1:] or aiomr.items(SAMPLE), partitions=4):
        print(pair)
