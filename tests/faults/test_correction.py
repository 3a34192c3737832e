import numpy as np
import pytest
import reedsolo

from redan.core import ecc


def flipped(data, bits):
    cells = np.frombuffer(data, np.uint8).copy()
    np.bitwise_xor.at(cells, np.asarray(bits) // 8, (1 << np.asarray(bits) % 8).astype(np.uint8))
    return cells.tobytes()


def mended(whole):
    cut = ecc.data_length(len(whole))
    assert not ecc.is_intact([whole[:cut]], whole[cut:])
    data, tail, flips = ecc.repair(whole[:cut], whole[cut:])
    return data + tail, flips


def guarded(size):
    data = np.random.default_rng(size).bytes(size)
    return data + ecc.trailer_for(data)


def test_the_parity_is_the_reedsolos_own(monkeypatch):
    monkeypatch.setattr(ecc, "_LANES", 2)
    grid = np.random.default_rng(0).integers(2**16, size=(300, 3), dtype=np.uint16)
    for words, parity in zip(grid.T, ecc._parity(grid).T, strict=True):
        assert parity.tolist() == list(ecc._reedsolo().rs_encode_msg(words.tolist(), 60)[-60:])


def test_other_users_of_the_reedsolo_are_left_alone():
    codec, whole = reedsolo.RSCodec(4), guarded(100)
    assert mended(flipped(whole, [5])) == (whole, 1)
    assert codec.decode(codec.encode(b"text"))[0] == b"text"


@pytest.mark.parametrize("size", [1, 4063, 4064, 4065, 8160, 8161, 20_001])
def test_thirty_flips_are_repaired_wherever_they_fall(size):
    whole, rng = guarded(size), np.random.default_rng(0)
    bits, codewords = 8 * len(whole), -(-(size + 32) // 4096)
    assert ecc.data_length(len(whole)) == size
    one_codeword = 16 * codewords * np.arange(30) + rng.integers(16, size=30)
    for flips in (rng.choice(bits, 30, replace=False), np.arange(30), bits - 1 - np.arange(30), one_codeword):
        assert mended(flipped(whole, flips)) == (whole, 30)


def test_every_byte_is_covered():
    whole = guarded(41)
    for byte in range(len(whole)):
        assert mended(flipped(whole, [8 * byte + byte % 8])) == (whole, 1)


def test_a_wiped_stretch_is_repaired():
    whole = guarded(40_000)
    assert mended(whole[:1000] + bytes(512) + whole[1512:])[0] == whole


@pytest.mark.parametrize("words", [31, 45, 500])
def test_too_much_damage_never_gives_other_data(words):
    with pytest.raises(ecc.BeyondRepair):
        mended(flipped(guarded(2000), 16 * np.arange(words)))


def test_data_that_the_parity_fits_but_the_hash_does_not_is_refused():
    whole = guarded(100)
    forged = flipped(whole[:132], [0])
    forged += ecc._parity(ecc._grid(forged)).tobytes() + whole[-8:]
    with pytest.raises(ecc.BeyondRepair):
        mended(forged)
