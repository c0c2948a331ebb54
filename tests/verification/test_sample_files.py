"""Samples as people save them."""

import numpy as np
import pytest

import onnx
import passwright as pw
from passwright.testing import parse_model
from support import normal

A, B = normal(2, 3), normal(2, 3, seed=1)
SUM = parse_model("(float[N,3] a, float[N,3] b) => (y) { y = Sub(a, b) }")


def tensors(folder, names):
    folder.mkdir(parents=True)
    for number, (name, array) in enumerate(zip(names, (A, B))):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{number}.pb")
    (folder / "output_0.pb").touch()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    np.savez(root / "positional.npz", A, B)
    np.savez(root / "extra.npz", a=A, b=B, token_type_ids=A)
    tensors(root / "zoo/test_data_set_0", "ab")
    tensors(root / "zoo/test_data_set_1", ["", ""])
    for name in ("arrays", "many", "empty"):
        (root / name).mkdir()
    np.save(root / "arrays/a.npy", A), np.save(root / "arrays/b.npy", B)
    for name in ("1.npz", "2.NPZ", "10.npz"):
        with (root / "many" / name).open("wb") as file:
            np.savez(file, a=A, b=B)
    (root / "many/._1.npz").touch(), (root / "many/notes.txt").touch()
    return root


@pytest.mark.parametrize(
    "name", ["positional.npz", "extra.npz", "arrays", "zoo/test_data_set_0", "zoo/test_data_set_1"]
)
def test_each_form_gives_the_same_feed(folder, name):
    np.testing.assert_array_equal(pw.Runner(SUM, check=False)(folder / name)["y"], A - B)


@pytest.mark.parametrize(("name", "count"), [("zoo", 2), ("many", 3)])
def test_a_folder_gives_all_its_samples(folder, name, count):
    model = parse_model("(float[2,3] a, float[2,3] b) => (y) { y = Sub(a, b) }")
    assert f"on {count} sets" in pw.verify(model, model, inputs=folder / name).reason


def test_an_npy_file_feeds_the_only_input(folder):
    runner = pw.Runner(parse_model("(float[2,3] x) => (y) { y = Neg(x) }"), check=False)
    np.testing.assert_array_equal(runner(folder / "arrays/a.npy")["y"], -A)


@pytest.mark.parametrize(("name", "cause"), [("empty", "holds no samples"), ("arrays/a.npy", "the model takes 2")])
def test_what_is_no_sample_is_named(folder, name, cause):
    with pytest.raises(pw.InputError, match=cause):
        pw.verify(SUM, SUM, inputs=folder / name)


def test_a_misspelt_name_does_not_give_an_input_its_default():
    model = parse_model("(float[2,3] a, float gain) => (y) <float gain = {2}> { y = Mul(a, gain) }")
    with pytest.raises(pw.InputError, match="did you mean 'gain'"):
        pw.verify(model, model, inputs={"a": A, "gains": np.float32(3)})


NEGATED = parse_model("(float[2,3] a) => (y) { y = Neg(a) }")


@pytest.mark.parametrize(("model", "names"), [(NEGATED, "aa"), (NEGATED, ["a", ""]), (NEGATED, ["a", "other"])])
def test_a_second_tensor_for_one_input_is_refused(model, names, tmp_path):
    tensors(tmp_path / "set", names)
    with pytest.raises(pw.InputError, match=r"input_1\.pb"):
        pw.verify(model, model, inputs=tmp_path / "set")


@pytest.mark.parametrize(
    ("model", "names"), [(NEGATED, "a.npy a.NPY"), (NEGATED, "a.npy second.npy"), (SUM, "a.npy b.npy b_2.npy")]
)
def test_an_array_that_may_be_a_further_sample_is_refused(model, names, tmp_path):
    for name in names.split():
        with (tmp_path / name).open("wb") as file:
            np.save(file, A)
    with pytest.raises(pw.InputError, match=names.split()[-1]):
        pw.verify(model, model, inputs=tmp_path)


def test_samples_beside_the_files_of_one_are_read_and_other_arrays_are_named(tmp_path, caplog):
    np.save(tmp_path / "a.npy", A), np.save(tmp_path / "label.npy", 3), np.savez(tmp_path / "more.npz", a=B)
    tensors(tmp_path / "set", "a")
    assert "on 3 sets" in pw.verify(NEGATED, NEGATED, inputs=tmp_path).reason
    assert "label.npy is left out" in caplog.text
