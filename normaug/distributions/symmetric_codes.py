"""Highly symmetric spherical codes, which descent from random points rarely finds.

A spherical code is a set of unit vectors. These come from the shortest vectors of the E8 and Leech
lattices, and from the Nordstrom-Robinson binary code. A section of a set is the subset that has
given inner products with a few fixed vectors, and is a code in fewer dimensions.
"""

import functools
import itertools

import numpy as np

# The generator polynomial of the binary Golay code, with one coefficient per bit.
GOLAY_POLYNOMIAL = 0b110001110101


def select_symmetric_code(count: int, dimension: int) -> np.ndarray | None:
    """Return the best-separated code with at least `count` rows and at most `dimension` columns.

    Returns None if there is no such code. The caller must not modify the result.
    """
    codes = _build_e8_codes() + _build_nordstrom_robinson_codes()
    if dimension >= 20:
        codes += _build_leech_codes()
    candidates = [code for code in codes if len(code) >= count and code.shape[1] <= dimension]
    # All points of a code are equivalent under its symmetries, so row 0 attains the maximum cosine.
    return min(candidates, key=lambda code: (code[1:] @ code[0]).max(), default=None)


@functools.cache
def _build_e8_codes() -> tuple[np.ndarray, ...]:
    """Return the root systems D4, D5, E6, E7 and E8, and a code of 56 points in 7 dimensions."""
    e8_roots = np.concatenate([2 * _build_axis_pairs(8), _build_even_signs(8)])
    e7_roots = e8_roots[e8_roots[:, 0] == e8_roots[:, 1]]
    e6_roots = e7_roots[e7_roots[:, 1] == e7_roots[:, 2]]
    root_systems = (_build_axis_pairs(4), _build_axis_pairs(5), e6_roots, e7_roots, e8_roots)
    return tuple(map(_project_to_sphere, (*root_systems, _select_section(e8_roots, 4))))


@functools.cache
def _build_nordstrom_robinson_codes() -> tuple[np.ndarray, ...]:
    """Return the codes with shapes (64, 14), (128, 15) and (288, 16)."""
    codewords = _build_golay_codewords()
    octad = codewords[codewords.sum(axis=1) == 8][0] == 1
    # Keep the codewords that have, within the octad, no bit set or the first and one other.
    octad_bits = codewords[:, octad]
    is_selected = octad_bits.sum(axis=1) == 2 * octad_bits[:, 0]
    vectors = 1 - 2 * codewords[is_selected][:, ~octad]
    section_128 = vectors[vectors[:, 0] == 1]
    section_64 = section_128[section_128[:, 1] == 1]
    with_axes = np.concatenate([vectors, 4 * np.eye(16), -4 * np.eye(16)])
    return tuple(map(_project_to_sphere, (section_64, section_128, with_axes)))


@functools.cache
def _build_leech_codes() -> tuple[np.ndarray, ...]:
    """Return codes of 56 to 4,600 points in 20 to 23 dimensions."""
    vectors = _build_leech_vectors()
    section_4600 = _select_section(vectors, 16)
    section_891 = _select_section(section_4600, 16)
    section_336 = _select_section(section_891, 16)
    # Two lattice vectors of squared norm 48: (5, 1, 1, ..., 1) and (1, 5, 1, ..., 1).
    first_normal, second_normal = 1 + 4 * np.eye(2, 24, dtype=np.float32)
    section_552 = vectors[vectors @ first_normal == 24]
    section_100 = section_552[section_552 @ second_normal == 24]
    section_275 = _select_section(section_552, 16)
    section_162 = _select_section(section_275, 16)
    section_112 = _select_section(section_275, 8)
    section_77 = _select_section(section_100, 16)
    section_56 = section_77[section_77 @ _select_section(section_100, 8)[0] == 16]
    sections: tuple[np.ndarray, ...] = (section_56, section_77, section_100, section_112)
    sections += (section_162, section_275, section_336, section_552, section_891, section_4600)
    return tuple(map(_project_to_sphere, sections))


def _build_leech_vectors() -> np.ndarray:
    """Return the 196,560 shortest vectors of the Leech lattice, scaled to squared norm 32."""
    codewords = _build_golay_codewords()
    # Shape (±2^8, 0^16): an even number of minus signs on each codeword of weight 8.
    supports = codewords[codewords.sum(axis=1) == 8].nonzero()[1].reshape(-1, 8)
    identity = np.eye(24, dtype=np.float32)
    octad_vectors = 2 * _build_even_signs(8) @ identity[supports]
    # Shape (∓3, ±1^23): the -3 at any index, and the signs flipped on any codeword.
    odd_vectors = (1 - 2 * codewords[:, None]).astype(np.float32) * (1 - 4 * identity)
    return np.concatenate(
        [4 * _build_axis_pairs(24), octad_vectors.reshape(-1, 24), odd_vectors.reshape(-1, 24)]
    )


def _build_golay_codewords() -> np.ndarray:
    """Return the 4,096 codewords of the extended binary Golay code, as rows of 24 bits."""
    basis = _unpack_bits(GOLAY_POLYNOMIAL << np.arange(12), 23)
    codewords = _unpack_bits(np.arange(2**12), 12) @ basis % 2
    return np.column_stack([codewords, codewords.sum(axis=1) % 2])


def _build_axis_pairs(dimension: int) -> np.ndarray:
    """Return all vectors ±e_i ± e_j with i < j < `dimension`."""
    axis_pairs = itertools.combinations(np.eye(dimension, dtype=np.float32), 2)
    vectors = np.array([(first + second, first - second) for first, second in axis_pairs])
    return np.concatenate([vectors, -vectors]).reshape(-1, dimension)


def _build_even_signs(dimension: int) -> np.ndarray:
    """Return all vectors of `dimension` entries ±1 with an even number of minus signs."""
    bits = _unpack_bits(np.arange(2**dimension), dimension)
    return (1 - 2 * bits[bits.sum(axis=1) % 2 == 0]).astype(np.float32)


def _unpack_bits(integers: np.ndarray, bit_count: int) -> np.ndarray:
    return integers[:, None] >> np.arange(bit_count) & 1


def _select_section(vectors: np.ndarray, inner_product: int) -> np.ndarray:
    """Return the rows of `vectors` that have `inner_product` with row 0.

    The entries are small integers, so the floating-point comparison is exact.
    """
    return vectors[vectors @ vectors[0] == inner_product]


def _project_to_sphere(vectors: np.ndarray) -> np.ndarray:
    """Center `vectors`, and return them as unit vectors in an orthonormal basis of their span."""
    centered = vectors - vectors.mean(axis=0, dtype=np.float64)
    _, singular_values, basis = np.linalg.svd(centered, full_matrices=False)
    coordinates = centered @ basis[singular_values > 1e-6].T
    return coordinates / np.linalg.norm(coordinates, axis=1, keepdims=True)
