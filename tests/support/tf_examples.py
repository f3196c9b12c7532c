"""`tf.Example`s and their records, encoded by hand from the wire format."""

import struct

import google_crc32c


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(**features):
    """Each feature is a list of integers or of bytes."""
    entries = []
    for name, items in features.items():
        if items and isinstance(items[0], bytes):
            feature = field(1, b"".join(field(1, item) for item in items))
        else:
            feature = field(3, field(1, b"".join(map(varint, items))))
        entries.append(field(1, field(1, name.encode()) + field(2, feature)))
    return field(1, b"".join(entries))


def framed(record):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(record))) + checked(record)
