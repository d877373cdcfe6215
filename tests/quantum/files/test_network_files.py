import json
from contextlib import suppress

import numpy as np
import pytest
from quantum_support import network_a

from quantum_ext import QuantumError, read_network

TABLE = """source,target,coupling,rate,dephasing
0,1,1,0.3,
1,2,0.5,0.2,
2,0,,0.1,
0,,,,0.1
1,,,,0.2
2,,,,0.3
"""
HEADER, *ROWS = TABLE.splitlines()
SAVED = {
    "clean": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "old mac": TABLE.replace("\n", "\r"),
    "semicolons": "sep=;\n" + TABLE.replace(",", ";").replace(".", ","),
    "tabs": TABLE.replace(",", "\t"),
    "padded": TABLE.replace(",", " , ").upper(),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in TABLE.splitlines()),
    "titled": f"Edges from source to target\n\n{HEADER}\n,,,,\n# 0,2,9\n" + "\n\n".join(reversed(ROWS)),
    "notes": "\n".join([f",{HEADER},note", *(f"{number},{row},see above" for number, row in enumerate(ROWS))]),
    "pandas": TABLE.replace("0,1,1,", "0,1.0,1e0,"),
    "both ways": TABLE + "1,0,1,0,0\n",
    "spaces": "# from to weight rate gamma\n0  1 1 .3 0\n1 2 .5 .2 0\n2 0 0 .1 0\n0 0 0 0 .1\n1 1 0 0 .2\n2 2 0 0 .3\n",
    "no trailing blanks": "\n".join(line.rstrip(",") for line in TABLE.splitlines()),
    "trailing commas": "\n".join([HEADER, *(f"{row}," for row in ROWS)]),
    "banners": f"#edges, as measured\n{HEADER}\n#### 2024\n#nodes follow\n" + "\n".join(ROWS),
    "two files joined": "\n".join([HEADER, *ROWS[:3], "\ufeff" + HEADER, *ROWS[3:]]),
    "long note": "\n".join([f"{HEADER},Lab notes", *(f'{row},"2 runs,\n#2 was best"' for row in ROWS)]),
    "gephi": "\n".join([f"{HEADER},Type,Id,timeset", *(f"{row},Directed,{n}," for n, row in enumerate(ROWS))]),
}


def read(tmp_path, content, name="my net (é).csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_network(tmp_path / name)


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == (network_a(), ("0", "1", "2"))


def test_names_keep_their_order_and_numbers_are_sorted(tmp_path):
    named = read(tmp_path, "source,target\nin,中\n中,out\n")
    assert named.nodes == ("in", "中", "out") and named.number("out") == 2
    np.testing.assert_array_equal(named.network.couplings, np.eye(3, k=1) + np.eye(3, k=-1))
    assert read(tmp_path, "source,target\n10,9\n9,1\n").nodes == ("1", "9", "10")
    with pytest.raises(QuantumError, match="no node 'Out': choose from in, 中, out"):
        named.number("Out")


def test_matrices_in_json_and_npz(tmp_path):
    arrays = {name: getattr(network_a(), name).tolist() for name in ("couplings", "rates", "dephasing")}
    arrays |= {"nodes": ["a", "b", "c"], "hbar": 2}
    np.savez(tmp_path / "a.npz", **arrays)
    expected = network_a().replace(hbar=2), ("a", "b", "c")
    assert read_network(tmp_path / "a.npz") == read(tmp_path, json.dumps(arrays).encode("utf-16"), "a.JSON") == expected


@pytest.mark.parametrize(
    ("name", "content", "sentence"),
    [
        ("a.csv", "a,b\nb,c\n", "no header"),
        ("a.csv", HEADER, "no rows"),
        ("a.csv", TABLE.replace("0.2,", "-0.2,"), "rate on line 3 is -0.2"),
        ("a.csv", TABLE.replace("0.5", "NaN"), "coupling on line 3 is 'NaN'"),
        ("a.csv", TABLE.replace("0.5", "0,5"), "Line 3 has more cells"),
        ("a.csv", TABLE + "0,2,1,,5\n", "line 8 needs a row of its own"),
        ("a.csv", TABLE + "1,0,2\n", "Lines 2 and 8 both give this coupling"),
        ("a.csv", TABLE + "0,1,,0.3\n", "Lines 2 and 8 both give this rate"),
        ("a.csv", TABLE + "All,,1.5\n", "line 8 needs a target"),
        ("a.csv", TABLE + "End of report\n", "Line 8 gives no value"),
        ("a.csv", TABLE.replace("coupling", "couplng"), "column 'couplng'"),
        ("a.csv", "source,target,rate\n0,1,0,5\n", "Line 2 has more cells"),
        ("a.csv", "source;target;rate\n0;1;1,234\n", "thousands or decimals"),
        ("a.csv", "source;target;rate\n0;1;1.234\n1;0;0,5\n", "thousands or decimals"),
        ("a.csv", "source,target\na,b\nB,c\n", "'b' and 'B' may be one node"),
        ("a.csv", 'source,target\n"a,b\nc,d\n', "Line 2 is not valid CSV"),
        ("a.csv", "source,target\n" + "".join(f"{n},{n + 1}\n" for n in range(9000)), "limit is 8,192"),
        ("a.csv", TABLE.encode("utf-16"), "save it as UTF-8"),
        ("a.csv", "source,target,hopping\nx,y,12 cm-1\n", "Line 2 has '12 cm-1' in the column 'hopping'"),
        ("a.csv", "source,target,bond\nx,y,strong\n", "Line 2 has 'strong' in the column 'bond'"),
        ("a.csv", "source,target,coupling,unit\nx,y,2,eV\n", "'eV' in the column 'unit'"),
        ("a.csv", "source,target,label\nx,y,3/4\n", "'3/4' in the column 'label'"),
        ("a.csv", "source,target,coupling,note\nx,y,0,75\n", "'75' in the column 'note'"),
        ("a.csv", "source,,target\nx,3,y\n", "column 2, which has no heading"),
        ("a.csv", ",source,target\n0.7,x,y\n", "column 1, which has no heading"),
        ("a.csv", "source,target,id\nx,y,0.7\n", "'0.7' in the column 'id'"),
        ("a.csv", "source,target,rate,type\nx,y,1,Undirected\n", "'Undirected' in the column 'type'"),
        ("a.csv", "source,target,coupling\nx,y,2 eV\n", "coupling on line 2 is '2 eV'"),
        ("a.csv", "source,target,coupling,rate\nx,y,0,75,\n", "is a comma part of a number"),
        ("a.csv", "source,target,coupling\nx,y,1\ny,z\n", "Line 3 gives no value"),
        ("a.csv", "source,target,coupling,energy\nx,y,,0\n", "Line 2 gives no value"),
        ("a.csv", "source,target,coupling\nx,y,1\nx,y,0\n", "Lines 2 and 3 both give"),
        ("a.txt", "source target coupling rate\nx y          0.3\n", "Line 2, 'x y 0.3', has fewer cells"),
        ("a.csv", "source,target,rate\nx,y,1\n#N/A,y,2\n", "Line 3, '#N/A,y,2', could be a row"),
        ("a.csv", "source,target\nx,y\n#z,y\n", "Line 3, '#z,y', could be a row"),
        ("a.tsv", "source\ttarget\trate\n#\ty\t2\n", "Line 2, .* could be a row"),
        ("a.csv", "source,target\nx,y # weak\n", "names the node 'y # weak'"),
        ("a.csv", "a,b,0.7\nsource,target,coupling\nx,y,1\n", "Line 1, 'a,b,0.7', lies above the header"),
        ("a.csv", "a,b\nsource,target\nx,y\n", "Line 1, 'a,b', lies above the header"),
        ("a.csv", "node,energy\nx,3\n\nsource,target,coupling\nx,y,1\n", "Line 2, 'x,3', lies above the header"),
        ("a.csv", 'source,target,rate,note\nx,y,1,"\ny,z,2,"\n', "quotation mark on line 2"),
        ("a.csv", "source,target\nx,y\t0.7\n", "target on line 2 .* control character"),
        ("a.csv", "source,target\nx,y\nz,NA\n", "target on line 3 is 'NA'"),
        ("a.csv", "source,target\nx,y\nTotal,1\n", "Line 3, 'Total', looks like a summary"),
        ("a.csv", "source,target\n0,1\n1,00\n", "'0' and '00' may be one node or two"),
        ("a.json", "[" * 100_000, "not a valid .json"),
        ("a.json", '{"couplings": [[0, 1], [2, 0]]}', r"a.json: couplings must be symmetric.*\[0, 1\]"),
        ("a.json", '{"coupling": [[0]]}', "'coupling' is none of"),
        ("a.json", '{"dephasing": [1], "dephasing": [2]}', "given twice"),
        ("a.json", '{"dephasing": [1, 2], "nodes": ["a", "a"]}', "2 different names"),
        ("a.json", "[[0, 1], [1, 0]]", "name its matrices"),
        ("a.json", "{", "line 1"),
        ("a.npz", "text", "not a valid .npz"),
        ("a.xlsx", "", "must end in"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_cause(tmp_path, name, content, sentence):
    with pytest.raises(QuantumError, match=sentence):
        read(tmp_path, content, name)


def test_a_damaged_archive_is_never_misread(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", couplings=network_a().couplings)
    whole, expected = (tmp_path / "a.npz").read_bytes(), read_network(tmp_path / "a.npz")
    for place in range(len(whole)):
        damaged = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
        with suppress(QuantumError):
            assert read(tmp_path, damaged, "b.npz") == expected
