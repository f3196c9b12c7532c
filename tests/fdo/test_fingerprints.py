"""Fingerprint64, at both ends of the lengths that each of its formulas takes."""

from embtool.fdo.logs.fingerprints import fingerprints

# From FarmHash's C++ code, through pyfarmhash.
BY_LENGTH = {
    0: 0x9AE16A3B2F90404F,
    1: 0x9F7A288C6979DABE,
    2: 0x29AAE78F2C0881D2,
    3: 0x8E062B7A05F4BA3F,
    4: 0x1F50F90CFA73D7A2,
    7: 0xC051CBDF308EE0A4,
    8: 0xF0B6B19188793F97,
    16: 0x6328DA6AC5BD7FBE,
    17: 0x5DB3670FDA6F3340,
    32: 0x88A3C507627DC3A9,
    33: 0xCA50BEC2065DCB13,
    64: 0xFC56AC292131B999,
    65: 0x05B355FD40485EC1,
    128: 0x717E76E5DE6C8475,
    129: 0x3EC1BFD34139F7BB,
    300: 0x9047F697E1BF3785,
}


def test_fingerprints_are_farmhashs():
    lengths = [*BY_LENGTH, *reversed(BY_LENGTH)]
    words = [bytes((37 * at + 200) % 256 for at in range(length)) for length in lengths]
    assert fingerprints(words).tolist() == [BY_LENGTH[length] for length in lengths]
    assert fingerprints([]).tolist() == []
