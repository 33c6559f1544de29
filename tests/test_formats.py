"""The files that the command reads and writes."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr

from tests.commands import X, left
from tests.helpers import assert_same


def in_folder(name, x):
    os.mkdir(name)
    for number, image in enumerate(x):
        tifffile.imwrite(f"{name}/scan_{number}.TIF", image, compression="zlib" if number else None)
    for other in ("._scan_1.TIF", "notes.txt"):
        Path(name, other).write_text("no image")


def page_by_page(name, x):
    for image in x:
        tifffile.imwrite(name, image, append=True)


def unlike_pages(name, x):
    with tifffile.TiffWriter(name) as file:
        for number, image in enumerate(x):
            file.write(image, metadata=None, compression="zlib" if number in (2, 5, 6) else None)


def in_hdf5(name, x, **options):
    with h5py.File(name, "w") as file:
        file.create_dataset("entry/data", data=x, **options)


def in_group(name, x, **options):
    zarr.open_group(name, **options).create_array("entry/data", data=x, chunks=(5, 4, 6))


INPUTS = {
    "a.npy": lambda name, x: np.save(name, np.asfortranarray(x.astype(">f4"))),
    "a.npz": np.savez_compressed,
    "a.npz:b": lambda name, x: np.savez(name, a=0 * x, b=x),
    "a.h5": in_hdf5,
    "a.HDF5:/entry/data": lambda name, x: in_hdf5(name, x, chunks=(5, 4, 3), compression="gzip"),
    "a.zarr": lambda name, x: zarr.create_array(name, data=x, chunks=(5, 4, 3)),
    "a.zarr:/entry/data": in_group,
    "b.zarr/entry/data": lambda name, x: in_group("b.zarr", x, zarr_format=2),
    "store": in_group,
    "group:/entry": in_group,
    "a.tif": lambda name, x: tifffile.imwrite(name, x, byteorder=">"),
    "imagej.tif": lambda name, x: tifffile.imwrite(name, x, imagej=True, truncate=True),
    "packed.tiff": lambda name, x: tifffile.imwrite(name, x, compression="zlib"),
    "tiled.ome.tif": lambda name, x: tifffile.imwrite(name, x, tile=(16, 16), ome=True),
    "pages.tif": page_by_page,
    "unlike.tif": unlike_pages,
    "with space=1/": in_folder,
}


def from_folder(name):
    return np.stack([tifffile.imread(path) for path in sorted(Path(name).iterdir())])


OUTPUTS = {
    "y.npy": np.load,
    "y.npz": lambda name: np.load(name)["result"],
    "y.h5": lambda name: h5py.File(name)["result"][()],
    "y.h5:/a/b": lambda name: h5py.File("y.h5")["a/b"][()],
    "y.zarr": lambda name: zarr.open(name)[...],
    "y.zarr:/a/b": lambda name: zarr.open_group("y.zarr")["a/b"][...],
    "y.tif": tifffile.imread,
    "y/": from_folder,
}
TURNED = X.cumsum(axis=1).cumsum(axis=0)


def make(name, x=X):
    INPUTS[name](name.partition(":")[0], x)


@pytest.fixture(params=["cpu", "streamed"])
def flags(request, device):
    return ["--strategy", request.param, "--device", device, "--chunk-bytes", "500"]


@pytest.mark.parametrize("name", INPUTS)
def test_each_input(name, command, flags):
    make(name)
    command("run", "p.py:turn", name, "-o", "y.npy", *flags)
    assert_same(np.load("y.npy"), TURNED)
    command("run", "p.py:columns", name, "-fo", "y.npy", *flags)
    assert_same(np.load("y.npy"), X.cumsum(axis=0))
    assert "float32[12,10,6]" in command("plan", "p.py:turn", name).out


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_output_and_replacing_it(name, command, flags):
    command("run", "p.py:same", "x.npy", "-o", name, *flags)
    assert "--force" in command("run", "p.py:turn", "x.npy", "-o", name, *flags, status=1).err
    assert_same(OUTPUTS[name](name), X)
    command("run", "p.py:turn", "x.npy", "-o", name, "--force", "--host-limit", "100", *flags)
    assert_same(OUTPUTS[name](name), TURNED)
    assert len(left()) == 3


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_output_keeps_shapes_and_dtypes(name, command):
    is_image = name in ("y.tif", "y/")
    arrays = [X.astype(dtype) for dtype in ("u1", "i2", "f2", "c8")] + [X[..., :3].astype("u1")]
    arrays += [X[:1, :, :1], X[None]] + ([] if is_image else [X > 4, X[:0], np.array(2.5), X[0, 0]])
    for x in arrays:
        np.save("x.npy", x)
        command("run", "p.py:same", "x.npy", "-fo", name)
        assert_same(OUTPUTS[name](name), x)
        command("run", "p.py:same", name, "-fo", "back.npy")
        assert_same(np.load("back.npy"), x)


@pytest.mark.parametrize("name", ["y.tif", "y/"])
def test_a_mask_becomes_an_image_of_bytes(name, command):
    np.save("x.npy", X > 4)
    command("run", "p.py:same", "x.npy", "-o", name)
    assert_same(OUTPUTS[name](name), (X > 4).astype(np.uint8))


@pytest.mark.parametrize("name", ["a.npz:b", "a.HDF5:/entry/data", "a.zarr:/entry/data"])
def test_writing_into_a_file_keeps_its_other_arrays(name, command):
    make(name)
    file = name.partition(":")[0]
    for _ in range(2):
        command("run", "p.py:turn", name, "-fo", f"{file}:/new/result")
    for inner, expected in ((name, X), (f"{file}:new/result", TURNED)):
        command("run", "p.py:same", inner, "-fo", "back.npy")
        assert_same(np.load("back.npy"), expected)
    assert "would delete an input" in command("run", "p.py:turn", name, "-fo", file, status=1).err
    command("run", "p.py:several", name, "-fo", f"{file}:/")
    command("run", "p.py:several", name, "-fo", f"low={file}:/l", "-o", f"top={file}")
    command("run", "p.py:turn", name, "-fo", f"{file}:/")
    for inner, expected in ((name, X), (f"{file}:high", X + 1), (f"{file}:result", TURNED)):
        command("run", "p.py:same", inner, "-fo", "back.npy")
        assert_same(np.load("back.npy"), expected)
    assert "Name one, as in" in command("plan", "p.py:turn", file, status=1).err
    assert "has no array 'nothing'" in command("plan", "p.py:turn", f"{file}:nothing", status=1).err
    if file != "a.npz":
        for inner in ("new", "new/result/deeper"):
            command("run", "p.py:turn", name, "-fo", f"{file}:/{inner}", status=1)


def test_an_input_may_be_replaced_and_keeps_its_mode_and_link(command):
    os.chmod("x.npy", 0o640)
    os.symlink("x.npy", "link.npy")
    command("run", "p.py:turn", "x.npy", "-fo", "link.npy")
    assert_same(np.load("x.npy"), TURNED)
    assert os.path.islink("link.npy") and os.stat("x.npy").st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["y.zarr", "y/", "./"])
def test_a_folder_of_other_things_is_never_replaced(name, command):
    os.makedirs(name, exist_ok=True)
    Path(name, "thesis.tex").write_text("mine")
    command("run", "p.py:turn", "x.npy", "-fo", name, status=1)
    assert Path(name, "thesis.tex").read_text() == "mine"


def file_of(name):
    path = Path(name.partition(":")[0])
    inside = [p for p in sorted(path.rglob("*")) if p.is_file() and p.stem[-1].isdigit()]
    return inside[-1] if path.is_dir() else path


@pytest.mark.parametrize("kept", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("name", INPUTS)
def test_a_truncated_file_is_refused_by_name(name, kept, command):
    make(name, np.random.default_rng(0).random((12, 40, 42), np.float32))
    os.truncate(path := file_of(name), int(path.stat().st_size * kept))
    said = command("run", "p.py:turn", name, "-o", "y.npy", status=1).err
    assert path.parts[0] in said and "Traceback" not in said and "y.npy" not in left()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5", "a.zarr", "a.tif"])
def test_a_file_of_another_format_is_refused_by_name(name, command):
    np.savez("real.npz", X)
    for other in ("p.py", "real.npz" if name == "a.npy" else "x.npy"):
        shutil.copy(other, name)
        assert f"{name} cannot be read as" in command("plan", "p.py:turn", name, status=1).err


def test_a_changed_byte_in_an_archive_is_noticed(command):
    np.savez("a.npz", X)
    data = bytearray(Path("a.npz").read_bytes())
    data[1000] ^= 1
    Path("a.npz").write_bytes(data)
    assert "CRC" in command("run", "p.py:turn", "a.npz", status=1).err


def test_unlike_images_are_refused_or_chosen(command):
    in_folder("scan", X)
    tifffile.imwrite("scan/scan_7.TIF", X[0].astype("u2"))
    assert "scan_7.TIF is uint16[10,6]" in command("plan", "p.py:turn", "scan", status=1).err
    page_by_page("two.tif", [X[0, :2], X[1]])
    assert "as in two.tif:0" in command("plan", "p.py:turn", "two.tif", status=1).err
    command("run", "p.py:same", "two.tif:1", "-o", "y.npy")
    assert_same(np.load("y.npy"), X[1])


class Marks:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(command):
    np.save("a.npy", np.array([Marks()]))
    np.savez("a.npz", np.array([Marks()]))
    Path("b.npy").write_bytes(pickle.dumps(Marks()))
    zarr.create_array("a.zarr", shape=1, dtype="u1", zarr_format=2, compressors=numcodecs.Pickle())
    Path("a.zarr/0").write_bytes(pickle.dumps(Marks()))
    for name in ("a.npy", "a.npz", "b.npy", "a.zarr"):
        assert name in command("run", "p.py:same", name, status=1).err
    assert "unpickled" not in left()


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.h5", "h5py", "hdf5"), ("a.zarr", "zarr", "zarr"), ("a.tif", "tifffile", "tiff")],
)
def test_a_missing_library_names_its_install_command(name, module, extra, command, monkeypatch):
    make(name)
    monkeypatch.setitem(sys.modules, module, None)
    for words in ([name], ["x.npy", "-o", f"b{name}"]):
        said = command("run", "p.py:same", *words, status=1).err
        assert f'pip install {module}, or pip install "residency[{extra}]"' in said


@pytest.mark.parametrize("file", ["y.h5", "y.npz", "y.zarr"])
@pytest.mark.parametrize("existed", [False, True])
def test_two_runs_that_write_into_one_file_both_arrive(file, existed, command):
    if existed:
        command("run", "p.py:same", "x.npy", "-o", f"{file}:/old")
    other = f"words='run p.py:turn x.npy -fo {file}:/b'"
    command("run", "p.py:beside", "x.npy", other, "-fo", f"{file}:/g/a")
    for inner, expected in [("g/a", X), ("b", TURNED), *[("old", X)] * existed]:
        command("run", "p.py:same", f"{file}:/{inner}", "-fo", "back.npy")
        assert_same(np.load("back.npy"), expected)
    assert len(left()) == 4


def test_a_file_that_appears_meanwhile_is_not_replaced(command):
    other = "words='run p.py:turn x.npy -o y.npy'"
    said = command("run", "p.py:beside", "x.npy", other, "-o", "y.npy", status=1).err
    (kept,) = Path().glob("y.npy.partial-*/new/y.npy")
    assert str(kept) in said
    assert_same([np.load("y.npy"), np.load(kept)], [TURNED, X])


def test_outputs_that_would_delete_more_than_themselves(command):
    in_hdf5("data.h5", X)
    with h5py.File("master.h5", "w") as file:
        file["frames"] = h5py.ExternalLink("data.h5", "/entry/data")
    for source in ("data.h5", "master.h5:/frames"):
        assert "an input" in command("run", "p.py:same", source, "-fo", "data.h5", status=1).err
    for name, other in (("y/", "dark.tif/0.tif"), ("y.zarr", "notes/mine.txt")):
        command("run", "p.py:same", "x.npy", "-o", name)
        command("run", "p.py:several", "x.npy", f"-folow={name}", f"-otop={name}/t.npy", status=2)
        Path(name, other).parent.mkdir()
        Path(name, other).touch()
        assert "would be lost" in command("run", "p.py:same", "x.npy", "-fo", name, status=1).err


def test_a_missing_part_of_an_hdf5_set_is_named(command):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    with h5py.File("master.h5", "w") as file:
        for at in (0, 6):
            in_hdf5(f"part{at}.h5", X[at : at + 6])
            file[f"links/data{at}"] = h5py.ExternalLink(f"part{at}.h5", "/entry/data")
            layout[at : at + 6] = h5py.VirtualSource(f"part{at}.h5", "/entry/data", X[:6].shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", data=X, external=[("part6.raw", 0, X.nbytes)])
        file["entry"] = h5py.ExternalLink("part0.h5", "/entry")
    for inner, expected in (("virtual", X), ("raw", X), ("entry", X[:6])):
        command("run", "p.py:same", f"master.h5:/{inner}", "-fo", "y.npy")
        assert_same(np.load("y.npy"), expected)
    os.remove("part6.h5")
    os.truncate("part6.raw", 100)
    for inner in ("virtual", "raw", "links", "links/data6"):
        assert "part6." in command("run", "p.py:same", f"master.h5:/{inner}", status=1).err


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "compressors": numcodecs.Blosc()},
        {"compressors": zarr.codecs.BloscCodec()},
        {"shards": (12, 40, 42)},
    ],
)
def test_short_chunks_that_zarr_would_accept(options, command):
    noise = np.random.default_rng(0).integers(0, 2**16, (12, 40, 42), np.uint16)
    zarr.create_array("a.zarr", data=noise, chunks=(6, 40, 42), **options)
    command("run", "p.py:same", "a.zarr")
    os.truncate(path := file_of("a.zarr"), 0 if "shards" in options else path.stat().st_size - 99)
    assert f"{path} is cut short" in command("run", "p.py:same", "a.zarr", status=1).err


def test_ome_axes_survive_a_folder_and_a_cut_is_noticed(command):
    x = X.reshape(3, 2, 2, 10, 6)
    os.mkdir("scan")
    for number in range(2):
        tifffile.imwrite(f"scan/{number}.ome.tif", x + number)
    command("run", "p.py:same", "scan", "-o", "y.npy")
    assert_same(np.load("y.npy"), np.stack([x, x + 1]))
    os.truncate("scan/1.ome.tif", os.path.getsize("scan/1.ome.tif") - 100)
    assert "1.ome.tif cannot" in command("run", "p.py:same", "scan/1.ome.tif", status=1).err


@pytest.mark.parametrize(
    "names",
    [
        ["img1", "IMG2", "img10"],
        ["t_-20", "t_-3", "t_0", "t_10"],
        ["scan-1", "scan-2", "scan-10"],
        ["a_0.25", "a_0.50", "a_1.00"],
    ],
)
def test_natural_order(names, command):
    os.mkdir("001")
    for name, image in zip(names, X, strict=False):
        tifffile.imwrite(f"001/{name}.tif", image)
    assert "a folder or a plain value" in command("run", "p.py:same", "001", status=2).err
    command("run", "p.py:same", "001/", "-o", "y.npy")
    assert_same(np.load("y.npy"), X[: len(names)])
    for name in ("b_0.5", "b_0.25"):
        tifffile.imwrite(f"001/{name}.tif", X[0])
    assert "could come first" in command("plan", "p.py:same", "001/", status=1).err


def test_a_missing_codec_names_its_install_command(command, monkeypatch):
    make("packed.tiff")
    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", {})
    assert "pip install imagecodecs" in command("plan", "p.py:same", "packed.tiff", status=1).err
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (4, 4), "u2", compression=32999, allow_unknown_filter=True)
    assert "pip install hdf5plugin" in command("plan", "p.py:same", "a.h5", status=1).err
