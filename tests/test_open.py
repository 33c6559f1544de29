"""Files are read as they are meant, or refused by the cause, in Python and in the command."""

import gc
import os
import pickle
import re
import shutil
from pathlib import Path

import astropy
import h5py
import mrcfile
import netCDF4
import nibabel
import numcodecs
import numpy as np
import psutil
import pytest
import scipy.io
import skimage
import tifffile
import xarray
import zarr
from astropy.io import fits

import residency as rs
from tests.commands import X, left
from tests.helpers import assert_same, python

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

STREAMED = {"strategy": "streamed", "device": "simulated", "chunk_bytes": 500}


def in_hdf5(name, x=X, **options):
    with h5py.File(name, "w", **options) as file:
        file["v"] = x


def in_netcdf(name, x=X, **options):
    coords = {"time": np.arange(len(x))}
    xarray.Dataset({"t": (["time", "y", "x"][: x.ndim], x)}, coords).to_netcdf(name, **options)


def in_zip(name, x=X):
    zarr.create_array("unzipped", data=x, chunks=(5, 4, 3)[: x.ndim], overwrite=True)
    shutil.make_archive(name.removesuffix(".zip"), "zip", "unzipped")


def in_mrc(name, x=X):
    mrcfile.new(name, x, compression="gzip" if name.endswith(".gz") else None).close()


def in_nifti(name, x=X):
    nibabel.save(nibabel.Nifti1Image(x, np.eye(4)), name)


def in_extension(name, x=X):
    units = [fits.PrimaryHDU(), fits.ImageHDU(0 * x, name="ERR"), fits.ImageHDU(x, name="SCI")]
    fits.HDUList(units).writeto(name)


def in_tiff(name, x=X, **options):
    tifffile.imwrite(name, x, photometric="minisblack", **options)


FILES = {
    "a.nc": in_netcdf,
    "a.nc:/t": lambda name, x: in_netcdf(name, x, format="NETCDF3_CLASSIC"),
    "records.cdf": lambda name, x: in_netcdf(
        name, x, format="NETCDF3_64BIT", unlimited_dims=["time"]
    ),
    "a.mat:/v": lambda name, x: in_hdf5(name, x, userblock_size=512),
    "a.ims:/v": in_hdf5,
    "a.zarr.zip": in_zip,
    "a.lsm": in_tiff,
    "a.SVS": in_tiff,
    "a.fits": fits.writeto,
    "a.fits.gz": fits.writeto,
    "a.fit:sci": in_extension,
    "a.fts:2": in_extension,
    "a.nii": in_nifti,
    "a.nii.gz": in_nifti,
    "a.mrc": in_mrc,
    "a.map.gz": in_mrc,
}


@pytest.mark.parametrize("name", FILES)
def test_each_format(name, way):
    FILES[name](name.partition(":")[0], X)
    assert_same(way.read(name), X)
    way.write("turn", name, "y.npy", **STREAMED)
    assert_same(np.load("y.npy"), X.cumsum(axis=1).cumsum(axis=0))


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
@pytest.mark.parametrize("name", FILES)
def test_each_format_cut_short(name, way):
    FILES[name](file := name.partition(":")[0], np.random.default_rng(0).random((12, 40, 42), "f4"))
    for kept in (0.97, 0.6, 0):
        os.truncate(file, int(os.path.getsize(file) * kept))
        assert file in way.refusal(name)


@pytest.mark.parametrize("name", ["a.nc:/t", "a.ims:/v", "a.zarr.zip", "a.fit:sci", "a.nii.gz"])
def test_a_stack_in_any_format(name, way):
    file, colon, inner = name.partition(":")
    os.mkdir("scan")
    for number in range(3):
        FILES[name](f"scan/t{number + 9}{file}", X + number)
    listed = [f"scan/t{number + 9}{name}" for number in range(3)]
    for place in (f"scan/{colon}{inner}", f"scan/t*{name}", f"sc*/**/t*{colon and ':/'}{inner}"):
        assert_same(way.read(place), np.stack([X, X + 1, X + 2]))
    assert_same(way.read(listed[::-1]), np.stack([X + 2, X + 1, X]))


PACKINGS = [
    {"dtype": "int16", "scale_factor": 0.01, "add_offset": 323.3, "_FillValue": -32767},
    {"dtype": "uint8", "scale_factor": np.float32(2), "_FillValue": 255},
    {"dtype": "float32", "_FillValue": -999.0},
]


@pytest.mark.parametrize("encoding", PACKINGS)
@pytest.mark.parametrize("name", ["2.zarr", "3.zarr", "a.nc", "a.h5"])
def test_packed_values_are_xarrays(name, encoding, way):
    data = xarray.Dataset({"t": ("time", [286.3, np.nan], {"units": "K"})}, {"time": [1, 2]})
    if is_zarr := name.endswith("zarr"):
        encoding = {key: np.asarray(value).item() for key, value in encoding.items()}
        data.to_zarr(name, encoding={"t": encoding}, zarr_format=int(name[0]))
    else:
        data.to_netcdf(name, encoding={"t": encoding}, engine="netcdf4")
    for raw in (False, True):
        options = {"engine": "zarr" if is_zarr else "netcdf4", "mask_and_scale": not raw}
        with xarray.open_dataset(name, **options) as expected:
            assert_same(way.read(name, raw=raw), expected.t.values)
    np.testing.assert_allclose(way.read(f"{name}:/t"), [286.3, np.nan], atol=0.31)


def test_each_file_of_a_stack_has_its_own_packing(way):
    for number, scale in enumerate([0.5, 0.25]):
        packing = {"dtype": "int16", "scale_factor": scale, "_FillValue": -1}
        in_netcdf(f"{number}.nc", X, encoding={"t": packing})
    assert_same(way.read("*.nc"), np.stack([X, X]).astype(float))


def test_a_plain_zarr_arrays_fill_value_is_data(way):
    zarr.create_array("a.zarr", data=(x := X.astype("u2")), zarr_format=2, fill_value=0)
    assert_same(way.read("a.zarr"), x)


def virtual(parts):
    layout = h5py.VirtualLayout((parts, 3), "i4")
    for at in range(parts):
        in_hdf5(f"part{at}.h5", np.full(3, at + 1, "i4"))
        layout[at] = h5py.VirtualSource(f"part{at}.h5", "v", (3,))
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)


def test_a_virtual_dataset_of_more_files_than_may_be_open(folder):
    virtual(130)
    code = f"""if True:
        import os, resource, h5py, numpy as np, residency as rs
        from residency.cli import main
        os.chdir({str(folder)!r})
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 4096))
        total = rs.pipeline(lambda x: x.sum())
        assert total(rs.open("all.h5")) == 3 * 130 * 131 // 2
        others = [open(os.devnull) for _ in range(100)]
        for limit in (200, 128):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 4096))
            assert main(["run", "p.py:same", "all.h5"]) == 1
            for opener in (rs.open, lambda name: h5py.File(name)["v"]):
                try:
                    total(opener("all.h5"))
                except rs.FileError as error:
                    print("refused", "ulimit -n" in str(error))
            assert total(rs.open("part*.h5")) == 3 * 130 * 131 // 2
            others.clear()
    """
    assert python("-c", code).count("refused True") == 4


@pytest.mark.parametrize("damage", [os.remove, lambda name: in_hdf5(name, np.ones(2, "i4"))])
def test_a_virtual_dataset_that_lacks_a_part(damage, way):
    virtual(3)
    damage("part1.h5")
    assert "part1.h5" in way.refusal("all.h5")
    with h5py.File("all.h5") as file, pytest.raises(rs.FileError, match=r"part1\.h5"):
        rs.pipeline(np.sum)(file["v"])


def test_a_users_zarr_array_with_a_short_chunk(folder):
    array = zarr.create_array("a.zarr", data=X, chunks=(3, 10, 6), shards=(6, 10, 6))
    os.truncate("a.zarr/c/1/0/0", 0)
    with pytest.raises(rs.FileError, match="c/1/0/0 is cut short"):
        rs.pipeline(np.sum)(array)


def test_what_waits_in_hdf5s_page_buffer_is_read(folder):
    in_hdf5("a.h5", np.zeros(2**17, "f4"), fs_strategy="page", fs_page_size=4096)
    with h5py.File("a.h5", "r+", page_buf_size=2**20) as file:
        for value in (5, 7):
            file["v"][3] = value
            assert rs.pipeline(np.sum)(file["v"]) == value == rs.open("a.h5")[3]


@pytest.mark.parametrize("version", [2, 3])
def test_frames_that_were_appended_after_consolidating(version, way):
    options = {"zarr_format": version}
    frames = zarr.open_group("a.zarr", **options).create_array("frames", data=X[:8])
    zarr.consolidate_metadata("a.zarr")
    frames.append(X[8:])
    for place in ("a.zarr", "a.zarr:/frames"):
        assert_same(way.read(place), X)


def test_a_compressed_store_of_version_2(way):
    zarr.create_array("a.zarr", data=X, zarr_format=2, compressors=numcodecs.Zlib())
    assert_same(way.read("a.zarr"), X)


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="needs Zarr 3.2")
def test_rectilinear_chunks(way):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        grid = [[5, 3, 4], [1, 9], [6]]
        array = zarr.create_array("a.zarr", shape=X.shape, dtype="f4", chunks=grid)
    rs.pipeline(np.copy, **STREAMED).run(X, out=array)
    assert_same([way.read("a.zarr", **STREAMED), rs.pipeline(np.copy)(array)], [X, X])


@pytest.mark.parametrize("counted", [8, 14])
@pytest.mark.parametrize("kind", ["ome", "imagej"])
def test_a_description_that_disagrees_with_the_pages(kind, counted, way):
    in_tiff("other.tif", np.zeros((counted, 10, 6), "f4"), **{kind: True})
    text = re.sub(r'UUID="[^"]*"', "", tifffile.tiffcomment("other.tif"))
    in_tiff("a.tif", description=text, metadata=None)
    assert "a.tif:pages" in way.refusal("a.tif")
    assert_same(way.read("a.tif:pages"), X)


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
@pytest.mark.parametrize("ends", [(5, 10), (5, 9), (6, 11), (1, 7)])
def test_a_tiff_that_was_appended_in_batches(ends, way):
    for batch in np.split(X, ends):
        tifffile.imwrite("a.tif", batch.squeeze(), append=True)
    assert_same(way.read("a.tif", **STREAMED), X)


@pytest.mark.parametrize("largest_page", [0, 2**20])
@pytest.mark.parametrize("nodata", [np.finfo("f4").min, np.float32("nan"), np.int16(-9999)])
def test_a_geotiffs_unwritten_tiles_are_its_nodata(nodata, largest_page, way, monkeypatch):
    monkeypatch.setattr("residency.io.formats.tiff._LARGEST_PAGE", largest_page)
    tile, tags = np.ones((16, 16), nodata.dtype), [(42113, "s", 0, repr(nodata.item()), True)]
    layout = {"shape": (16, 32), "dtype": tile.dtype, "tile": (16, 16)}
    tifffile.imwrite("a.tif", iter([tile, None]), extratags=tags, metadata=None, **layout)
    assert_same(way.read("a.tif"), np.hstack([tile, tile * nodata]))


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}])
def test_a_slide_is_its_full_resolution_and_is_read_in_tiles(layout, way, monkeypatch):
    monkeypatch.setattr("residency.io.formats.tiff._LARGEST_PAGE", 0)
    slide = np.random.default_rng(0).integers(0, 255, (50, 70, 3), np.uint8)
    with tifffile.TiffWriter("a.svs") as file:
        options = {"description": "Aperio Image Library", "metadata": None, "compression": "zlib"}
        file.write(slide, **options, **layout)
        file.write(slide[::5, ::5], **options, subfiletype="tile" not in layout)
    monkeypatch.delattr(tifffile.TiffPage, "asarray")
    assert_same([way.read("a.svs"), rs.open("a.svs")[20:40, 30:]], [slide, slide[20:40, 30:]])


def series(*names):
    os.makedirs("scan", exist_ok=True)
    for number, name in enumerate(names):
        in_tiff(f"scan/{name}.tif", np.full((2, 2), number, "u1"))


@pytest.mark.parametrize(
    "names",
    [
        [f"Sample A -00{number}" for number in range(4)],
        ["z_-0", "z_-1", "z_-2"],
        ["t0_z1", "t0_z2", "t1_z1", "t1_z2"],
        ["5", "10", "15", "20"],
        ["20200130", "20200131", "20200201", "20200202"],
        ["m_2020-11", "m_2020-12", "m_2021-01", "m_2021-02"],
        ["2020-12-31T23", "2021-01-01T00", "2021-01-01T01"],
        ["A2020353", "A2020361", "A2021001", "A2021009"],
        ["t_120058", "t_120059", "t_120100", "t_120101"],
        ["01-12-2020", "02-12-2020"],
        ["blue", "green", "red"],
    ],
)
def test_a_complete_series_is_stacked_in_order(names, way):
    series(*names)
    assert way.read("scan")[:, 0, 0].tolist() == list(range(len(names)))


@pytest.mark.parametrize(
    ("members", "strangers", "named"),
    [
        (["p_0000", "p_0001", "p_0003"], [], "p_0001"),
        (["t0_z1", "t0_z2", "t1_z1", "t2_z1", "t2_z2"], [], "t1_z1"),
        (["2020-01-30", "2020-01-31", "2020-02-02"], [], "2020-01-31"),
        (["p_0001", "p_0002", "p_0003"], ["dark"], "dark"),
        (["p_0001", "p_0002", "p_0003"], ["p_0002 (copy)"], "p_0002 (copy)"),
        (["8", "9", "10"], ["9 - Copy"], "9 - Copy"),
    ],
)
def test_a_gap_or_a_stranger_is_named_with_the_glob_to_use(members, strangers, named, way):
    series(*members, *strangers)
    said = way.refusal("scan")
    assert f"{named}.tif" in said
    assert way.read(re.search("'(.*)'", said)[1])[:, 0, 0].tolist() == list(range(len(members)))


def test_other_doubts_about_a_series(way):
    series("a -1", "a -2", "b_1", "b_2", "b_2 copy")
    assert "minus sign" in way.refusal("scan/a*")
    assert "b_2 copy.tif" in way.refusal("scan/b_*.tif")
    assert "No file matches" in way.refusal("scan/c*.tif")
    for number in range(5):
        np.save(f"scan/{number}.npy", X)
    assert "several formats" in way.refusal("scan")


def test_a_long_stack_is_opened_as_it_is_read(way, monkeypatch):
    os.mkdir("scan")
    for number in range(300):
        np.save(f"scan/{number}.npy", np.full(2, number))
    opened, most = [], []
    read = np.lib.format.read_magic

    def counted(file):
        opened.append(file.name)
        most.append(psutil.Process().num_fds())
        return read(file)

    monkeypatch.setattr(np.lib.format, "read_magic", counted)
    assert rs.open("scan").shape == (300, 2) and len(opened) <= 3
    assert way.read("scan")[:, 0].tolist() == list(range(300))
    assert len(opened) < 310 and max(most) < most[0] + 60
    np.save("scan/150.npy", np.zeros(3))
    assert "150.npy is float64[3]" in way.refusal("scan")


def test_only_what_does_not_exist_is_said_not_to(way):
    in_hdf5("a.dat")
    os.symlink("gone.h5", "link.h5")
    for place in ("a.dat", "a.dat:/v", "https://localhost/a.zarr"):
        assert "does not exist" not in way.refusal(place)
    assert "link to gone.h5, which does not exist" in way.refusal("link.h5:/v")
    assert "b.nc does not exist" in way.refusal("b.nc:/t")
    scipy.io.savemat("old.mat", {"v": X})
    assert "-v7.3" in way.refusal("old.mat:/v")


@pytest.mark.parametrize("has_defaults", [True, False])
def test_a_nexus_files_signal_is_chosen(has_defaults, way):
    with h5py.File("a.nxs", "w") as file:
        file["entry/monitor"], file["entry/data/counts"] = X[0], X
        file["entry/data/angle"] = np.arange(12) / 2
        file["entry"].attrs["NX_class"] = "NXentry"
        said = {"NX_class": "NXdata", "signal": "counts", "axes": ["angle", ".", "."]}
        file["entry/data"].attrs.update(said)
        if has_defaults:
            file.create_group("other").attrs["NX_class"] = "NXentry"
            file.attrs["default"], file["entry"].attrs["default"] = "entry", np.bytes_("data")
    assert_same([way.read("a.nxs"), way.read("a.nxs:/entry/monitor")], [X, X[0]])
    way.write("same", "a.nxs", "y.nc")
    assert xarray.load_dataarray("y.nc").angle[3] == 1.5


@pytest.mark.parametrize(("version", "image"), [(2, ""), (3, ""), (2, "0")])
def test_an_ome_zarrs_full_resolution_is_chosen(version, image, way):
    group = zarr.open_group("a.ome.zarr", path=image, zarr_format=version)
    group.create_array("half", data=X[:, ::2, ::2])
    group.create_array("whole", data=X)
    said = {
        "multiscales": [{"axes": list("zyx"), "datasets": [{"path": "whole"}, {"path": "half"}]}]
    }
    group.attrs.update(said if version == 2 else {"ome": said})
    assert_same(way.read("a.ome.zarr"), X)


def shipped(module, path):
    if not (found := Path(module.__file__).parent / path).exists():
        pytest.skip(f"{module.__name__} came without {path}")
    return str(found)


def by_xarray(path, name):
    return xarray.load_dataset(path, decode_times=False)[name].values


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "path", "inner", "read"),
    [
        *(
            (nibabel, f"tests/data/{name}", "", lambda path, _: nibabel.load(path).dataobj[...])
            for name in ("anatomical.nii", "functional.nii", "example_nifti2.nii.gz")
        ),
        *(
            (
                astropy,
                f"io/fits/tests/data/{name}.fits",
                inner,
                lambda p, n: fits.getdata(p, int(n)),
            )
            for name, inner in [("scale", "0"), ("blank", "0"), ("comp", "1"), ("test0", "3")]
        ),
        (astropy, "io/fits/tests/data/o4sp040b0_raw.fits", "1", lambda p, n: fits.getdata(p, 1)),
        (scipy.io, "tests/data/example_1.nc", "rh", by_xarray),
        (scipy.io, "tests/data/example_2.nc", "Temperature", by_xarray),
        (scipy.io, "tests/data/example_3_maskedvals.nc", "var6_char", None),
        (scipy.io, "tests/data/example_3_maskedvals.nc", "var7_2d", by_xarray),
        (scipy.io, "matlab/tests/data/testhdf5_7.4_GLNX86.mat", "testdouble", None),
        (skimage, "data/multipage.tif", "", lambda path, _: tifffile.imread(path)),
    ],
)
def test_files_that_packages_ship(module, path, inner, read, way):
    path = shipped(module, path)
    place = f"{path}:{inner}" if inner else path
    if inner == "var6_char":
        assert "pipelines take numbers" in way.refusal(place)
        return
    expected = read(path, inner) if read else np.arange(9)[:, None] * np.pi / 4
    assert_same(way.read(place), expected.astype(expected.dtype.newbyteorder("=")))


def test_nibabels_proxies(folder):
    image = nibabel.Nifti1Image(X / 7, np.eye(4), dtype="int16")
    nibabel.save(image, "a.nii")
    proxy = nibabel.load("a.nii").dataobj
    for source in (proxy, rs.open("a.nii")):
        assert_same(rs.pipeline(np.copy, **STREAMED)(source), np.asarray(proxy))
    assert_same(rs.open("a.nii", raw=True)[:], proxy.get_unscaled())
    minc = nibabel.load(shipped(nibabel, "tests/data/tiny.mnc")).dataobj
    with pytest.raises(rs.InputError, match=r"np\.asarray\(x\)"):
        rs.pipeline(lambda x: x + 1)(minc)


def test_unsigned_fits_and_its_stored_numbers(way):
    fits.writeto("a.fits", x := (X * 5000).astype("u2"))
    assert_same([way.read("a.fits"), way.read("a.fits", raw=True)], [x, (x ^ 2**15).view("i2")])


@pytest.mark.parametrize(
    "index",
    [3, -1, (), ..., np.s_[::-3, 2], np.s_[9:2], np.s_[2, ..., 1], np.s_[1, None, [3, 1]], X > 4],
)
def test_a_source_is_indexed_like_an_array(index, folder):
    source = rs.open(Path("x.npy"))
    assert_same([source[index], np.asarray(source)], [X[index], X])
    assert (source.shape, source.dtype, source.ndim, len(source)) == (X.shape, X.dtype, 3, 12)


def test_a_source_follows_its_file_and_closes_it(folder):
    in_hdf5("a.h5")
    total = rs.pipeline(np.sum)
    with rs.open("a.h5") as source:
        assert total(source) == X.sum()
        rs.pipeline(lambda x: x[:2], overwrite=True).run(source, out="a.h5:/v")
        os.chdir("/")
        assert total(source) == total(pickle.loads(pickle.dumps(source))) == X[:2].sum()
    os.chdir(folder)
    gc.collect()
    gc.disable()
    try:
        in_netcdf("a.nc")
        total(rs.open("a.nc"))
        total.run(rs.open("a.h5"), out="x.npy", overwrite=True)
        h5py.File("a.h5", "r+").close()
        netCDF4.Dataset("a.nc", "r+").close()
    finally:
        gc.enable()
    with pytest.raises(rs.InputError, match="only reads"):
        rs.pipeline(lambda x: x.__iadd__(1), mutates=True)(rs.open("x.npy"))
    assert left() == {"p.py", "x.npy", "a.h5", "a.nc"}


@pytest.mark.parametrize(
    "names",
    [
        ["30-12-2020", "31-12-2020", "01-01-2021"],
        ["t_01Jan2020", "t_01Feb2020", "t_01Mar2020"],
        ["z-2", "z-1", "z0", "z1"],
    ],
)
def test_names_that_do_not_sort(names, way):
    series(*names)
    assert "the order is open" in way.refusal("scan") and "a list" in way.refusal("scan/*.tif")


def test_packing_that_is_no_number(way):
    in_hdf5("a.h5")
    with h5py.File("a.h5", "r+") as file:
        file["v"].attrs["scale_factor"] = [0.5, 0.25]
    assert "raw=True" in way.refusal("a.h5")
    assert_same(way.read("a.h5", raw=True), X)
