import numpy as np
import pytest
import torch

import fasttucker as ft
from tests.io.forms import GUESS, dense, filled, guessed, rewritten, saved

EXPECTED = [[[1.5, np.nan]], [[np.nan, 0]]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tns", "# a comment, with a comma\n1 1 1 1.5\n\n2\t1  2 0 # another\n"),
        ("a.TNS", "\ufeff1 1 1 1.5\r\n2 1 2 0.0\r\n"),
        ("a.csv", "0 0 0 1.5\n1 0 1 0\n"),
        ("a.csv", "0,0,0,1.5\n1,0,1,0\n0,0,1,\n"),
        ("a.csv", "0;0;0;1,5\n1;0;1;0\n"),
        ("a.csv", '"0","0","1","n/a",\n"0","0","0","1.5",\n"1","0","1","0",\n'),
        ("a.txt", "0.000e+00 0.000e+00 0.000e+00 1.500e+00\n1.0 0.0 1.0 0.0\n0 0 1 nan\n"),
    ],
)
def test_text_entries(tmp_path, name, text):
    np.testing.assert_array_equal(dense(ft.read(saved(tmp_path, text, name))), EXPECTED)


@pytest.mark.parametrize(
    ("name", "text", "error", "message"),
    [
        ("a.tns", "1 1 1.5\n1 0 2.5\n", IndexError, "row 2.* mode 1, which counts from 1"),
        ("a.csv", "0 0 1.5\n-1 0 2.5\n", IndexError, "'-1' is not an index of mode 0"),
        ("a.csv", "0 0 1.5\n0.5 0 2.5\n", ValueError, "'0.5' is not an index"),
        ("a.csv", "0 0 1.5\n0 3000000000 2.5\n", IndexError, "not an index of mode 1"),
        ("a.csv", "0 0 1.5\n0 1 inf\n", ValueError, "row 2.*is infinite"),
        ("a.csv", "0 0 1.5\n0 1 1 2.5\n", ValueError, "line 2"),
        ("a.csv", "0 0 0 1.5\n0 1 2\n", ValueError, "row 2 has fewer than 4 fields"),
        ("a.csv", "1,2,3,4,5,6,7,8\n", ValueError, "not 8 fields"),
        ("a.csv", "Trips\n0 1 1.5\n2 3 2.5\n", ValueError, "row 2 is not column names"),
        ("a.tns", "i j value\n1 1 1\n", ValueError, "only numbers"),
    ],
)
def test_bad_entries(tmp_path, name, text, error, message):
    with pytest.raises(error, match=message):
        ft.read(saved(tmp_path, text, name))


def test_the_output_counts_as_its_format_does(tmp_path):
    text = "1 1 1.5\n2 2 0.1\n"
    assert rewritten(tmp_path, text, "a.tns") == text + "1 2 7.26\n2 1 7.26\n"
    assert rewritten(tmp_path, "1 1 4\n1 3 5\n", "a.tns", "b.csv") == "0 0 4\n0 2 5\n0 1 7\n"


def test_npz_entries(tmp_path):
    entries = {"indices": np.int32([[0, 0], [1, 0]]), "values": np.float32([1.1, 2])}
    np.savez(tmp_path / "in.npz", **entries, shape=[3, 2], names=["a", "b", "c"])
    source, fill = guessed(tmp_path / "in.npz", time=1)
    source.write(tmp_path / "out.npz", fill)
    assert np.load(tmp_path / "out.npz")["filled"].tolist() == [False, False, True, True]
    assert np.load(tmp_path / "out.npz")["names"].tolist() == ["a", "b", "c"]
    expected = np.float32([[1.1, GUESS], [2, GUESS], [np.nan, np.nan]])
    np.testing.assert_array_equal(dense(ft.read(tmp_path / "out.npz")), expected)


def test_a_marker_is_not_averaged_into_a_repeated_entry(tmp_path):
    assert ft.read(saved(tmp_path, "0 0 4\n0 0 -1\n"), missing=-1).values.tolist() == [4]


def test_sparse_tensors_are_averaged_not_summed():
    indices = [[0, 0, 1], [1, 1, 0]]
    tensor = torch.sparse_coo_tensor(indices, [2.0, 4.0, 0.0], (2, 2), check_invariants=True)
    assert ft.read(tensor).duplicates == 1
    result = filled(tensor)
    assert result.is_sparse
    torch.testing.assert_close(result.to_dense(), torch.tensor([[GUESS, 3], [0, GUESS]]))


@pytest.mark.parametrize(("size", "message"), [(10**5, "over the limit"), (100, "add_rows='all'")])
def test_a_sparse_tensor_is_not_made_dense(size, message):
    with pytest.raises(ValueError, match=message):
        filled(ft.Observations([[0, 1, 2]], [1.0], (size,) * 3))
