import numpy as np
import pytest
from scipy import constants

from quantum_ext import QuantumError, hbar_in, read_network

REAL = np.array([[120, -35.5, 4], [-35.5, 0, 0.25], [4, 0.25, 310]])
COMPLEX = REAL + 1j * np.array([[0, 2, -1.5], [-2, 0, 0], [1.5, 0, 0]])
TEXT = "120,-35.5,4\n-35.5,0,0.25\n4,0.25,310\n"
COUNTED = ("1", "2", "3")


def labelled(heading, labels):
    return heading + "\n" + "\n".join(f"{label},{row}" for label, row in zip(labels, TEXT.split(), strict=True))


def read(tmp_path, text, **options):
    (tmp_path / "h.csv").write_bytes(text.encode())
    return read_network(tmp_path / "h.csv", **options)


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        (TEXT, COUNTED),
        ("\ufeff" + TEXT.replace("\n", ",,\r\n"), COUNTED),
        ("sep=;\n" + TEXT.replace(",", ";").replace(".", ","), COUNTED),
        (TEXT.replace(",", "   ").replace(".", ","), COUNTED),
        ("% made in 2021\n" + TEXT.replace(",", "\t").replace("-", "\N{MINUS SIGN}"), COUNTED),
        ("Table 2,,\n\n" + TEXT.replace(",", ", ").replace("120", "1.2D+02") + "\nEnd of table", COUNTED),
        ("".join(f",{row}\n" for row in TEXT.split()), COUNTED),
        (TEXT.replace(",", ",,"), COUNTED),
        ("a,b,c\n" + TEXT, ("a", "b", "c")),
        ("0,1,2\n" + TEXT, ("0", "1", "2")),
        (labelled(",0,1,2", "012"), ("0", "1", "2")),
        (labelled("site,1,2,3", "123"), COUNTED),
        (labelled(",a,b,c", "012"), ("a", "b", "c")),
        (labelled("site,a,b,c", "abc"), ("a", "b", "c")),
        (labelled("", "xyz"), ("x", "y", "z")),
    ],
)
def test_a_matrix_as_people_save_it(tmp_path, text, nodes):
    named = read(tmp_path, text)
    np.testing.assert_array_equal(named.network.hamiltonian, REAL)
    assert named.nodes == nodes and named.network.hamiltonian.dtype == float


@pytest.mark.parametrize("matrix", [REAL, COMPLEX])
def test_numpys_own_formats(tmp_path, matrix):
    np.savetxt(tmp_path / "a.txt", matrix, header="a Hamiltonian")
    np.savetxt(tmp_path / "b.csv", matrix, delimiter=",")
    np.save(tmp_path / "c.npy", np.asfortranarray(matrix))
    np.savez(tmp_path / "d.npz", matrix)
    np.savez_compressed(tmp_path / "e.npz", H=matrix, dephasing=0.0)
    for file in tmp_path.iterdir():
        network, nodes = read_network(file)
        assert np.array_equal(network.hamiltonian, matrix) and nodes == COUNTED, file.name


@pytest.mark.parametrize("text", ["1,2+0.5i\n2-0.5i,3", "1;2 + 0,5im\n2 - 0,5im;3", "(1+0j) (2+.5j)\n(2+-.5j) 3"])
def test_complex_numbers_of_other_programs(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text).network.hamiltonian, [[1, 2 + 0.5j], [2 - 0.5j, 3]])


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        (TEXT.replace("4,0.25", "4,0.52"), "row 2, column 3 has 0.25, and row 3, column 2 has 0.52"),
        (TEXT.replace("310", "310-1j"), "diagonal is not real in row 3"),
        (TEXT.replace("-35.5", "(35.5)"), r"Line 1 has '\(35.5\)'"),
        (labelled("site,a,b,c", "abc").replace("310", "n/a"), "Line 4 has 'n/a'"),
        (TEXT.replace("310", "NaN"), "Line 3 has 'NaN'"),
        (TEXT.replace("120", "12O"), "Line 1 has '12O'"),
        (TEXT.replace("310", "1e999"), "Line 3 has '1e999'"),
        (TEXT.replace(",0,", ",,"), "Line 2 has a blank entry"),
        (TEXT.replace(".", ","), "line 1 has 4"),
        (TEXT + "88.5,-35.25,314.25", "4 rows needs 4 numbers"),
        ("12,410;5\n5;12,530", "thousands or decimals"),
        ("0,1\n1,2\n2,0\n", "or a list of edges"),
        (labelled(",a,b,c", "acb"), "different orders"),
        ("a,a,c\n" + TEXT, "3 different names"),
        ("# in cm^-1\n" + TEXT, "mentions cm-1, but would be read with hbar = 1"),
        ("Couplings (meV)\nsource,target,coupling\na,b,1", "mentions meV"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, sentence):
    with pytest.raises(QuantumError, match=sentence):
        read(tmp_path, text)


def test_units_set_hbar_and_must_agree_with_the_file(tmp_path):
    joules = {"cm-1": 100 * constants.h * constants.c, "meV": constants.eV / 1000, "eV": constants.eV}
    for units, energy in joules.items():
        assert read(tmp_path, TEXT, units=units).network.hbar == pytest.approx(constants.hbar / energy / constants.pico)
    assert read(tmp_path, "# eV\n" + TEXT, units="eV").network.hbar == hbar_in("eV")
    with pytest.raises(QuantumError, match="mentions eV, but would be read in meV"):
        read(tmp_path, "# eV\n" + TEXT, units="meV")
    np.savez(tmp_path / "a.npz", hamiltonian=REAL, hbar=2)
    with pytest.raises(QuantumError, match="Its hbar is 2"):
        read_network(tmp_path / "a.npz", "meV")


@pytest.mark.parametrize("array", [np.ones(3), np.ones((2, 3)), np.array([["a"]]), np.array([[None]])])
def test_an_array_that_is_no_matrix_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(QuantumError, match=r"square matrix|must be numbers|Python objects"):
        read_network(tmp_path / "a.npy")
