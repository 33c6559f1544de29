"""Results in files keep their meaning, and leave the rest of a store as it was."""

import os
import uuid

import dask
import dask.array as da
import h5py
import hdf5plugin
import mrcfile
import netCDF4
import nibabel
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray
import yaozarrs
import zarr

import residency as rs
from tests.commands import X, left
from tests.helpers import assert_same, notes

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

STREAMED = {"strategy": "streamed", "device": "simulated", "chunk_bytes": 500}
GRID = xarray.DataArray(
    X,
    {
        "time": pd.date_range("2020-01-01", periods=12),
        "lat": ("lat", np.linspace(-45, 45, 10), {"units": "degrees_north"}),
    },
    ("time", "lat", "lon"),
    name="t",
)


def loaded(place):
    file, _, inner = place.partition(":/")
    group, _, name = (inner or "result").rpartition("/")
    engine = "zarr" if file.endswith(".zarr") else "netcdf4"
    return xarray.load_dataset(file, engine=engine, group=group or None)[name]


def stored(name, data=GRID, **options):
    if name.endswith(".zarr"):
        data.to_zarr(name, zarr_format=2 if "2" in name else 3, **options)
    else:
        kind = "NETCDF3_CLASSIC" if "3" in name else "NETCDF4"
        data.to_netcdf(name, engine="netcdf4", format=kind, **options)


@pytest.mark.parametrize("source", ["a2.zarr", "a.nc", "a.h5"])
@pytest.mark.parametrize("out", ["y.nc", "y.h5", "y.zarr:/g/r"])
def test_names_and_coordinates_follow_their_axes(source, out, way):
    stored(source)
    for pipeline, expected in (
        ("crop", GRID[1::2, 2:, ::-1]),
        ("project", GRID.max("time").T),
        ("mask", GRID > 4),
    ):
        way.write(pipeline, source, out, force=True, **STREAMED)
        found = loaded(out).rename(None)
        if "zarr" in out:  # The coordinates of the crop stay in the store, under the first names.
            found = found.rename(dict(zip(found.dims, expected.dims, strict=True)))
        xarray.testing.assert_equal(found, expected)
        assert found.lat.units == "degrees_north"


def test_axes_that_are_not_known_get_neutral_names(way):
    stored("a.nc")
    for pipeline, dims in (
        ("smooth", GRID.dims),
        ("rows", ("time", "dim_1", "dim_2")),
        ("mixed", ("time", "dim_1", "dim_2")),
    ):
        way.write(pipeline, "a.nc", "y.nc", force=True)
        assert loaded("y.nc").dims == dims
    way.write("same", "x.npy", "y.nc", force=True)
    assert loaded("y.nc").dims == ("dim_0", "dim_1", "dim_2")


def test_coordinates_that_no_longer_hold_are_dropped(folder):
    stored("a.nc", GRID[..., :1])
    halved = rs.kernel(lambda x: x[::2] + x[1::2], split=0, stride=2)

    def work(x):
        return {"change": x[1:] - x[:-1], "halved": halved(x), "lat": x.mean(axis=0) @ x[0].T}

    rs.pipeline(work).run(rs.open("a.nc"), out="y.nc")
    found = xarray.load_dataset("y.nc")
    assert found.change.dims == ("time", "lat_2", "lon") and found.halved.dims[0] == "time_2"
    assert {"time", "time_2"}.isdisjoint(found.coords) and found.lat.dims == ("lat_2", "lat_3")


@pytest.mark.parametrize("out", ["y.nc", "y.h5", "y.zarr"])
def test_xarrays_results_and_users_own_arrays_keep_their_labels(out, folder):
    data = GRID.assign_coords(lon=list("abcdef")).to_dataset().assign(u=GRID[0, :, 0].variable)
    rs.pipeline(lambda d: d - d.mean("lat")).run(data, out=out)
    for name in ("t", "u"):
        xarray.testing.assert_allclose(loaded(f"{out}:/{name}"), (data - data.mean("lat"))[name])
    opener = {"y.nc": netCDF4.Dataset, "y.h5": h5py.File, "y.zarr": zarr.open}[out]
    rs.pipeline(np.abs).run(opener(out)["t"], out="again.nc")
    xarray.testing.assert_equal(loaded("again.nc").rename("t"), abs(loaded(f"{out}:/t")))


def test_a_store_that_is_one_array_keeps_its_labels_too(way):
    stored("a.nc")
    way.write("same", "a.nc", "y.zarr")
    assert zarr.open_array("y.zarr").metadata.dimension_names == GRID.dims
    way.write("same", "y.zarr", "y.nc")
    xarray.testing.assert_equal(loaded("y.nc").rename("t"), GRID)


@pytest.mark.parametrize("name", ["a2.zarr", "a.zarr", "a.nc", "a3.nc", "a.h5"])
def test_xarray_still_opens_a_store_that_was_written_into(name, way):
    packing = {"t": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    stored(name, GRID.to_dataset().assign_attrs(title="kept"), encoding=packing)
    np.save("other.npy", X[:5, 0])
    way.write("same", f"{name}:/t", f"{name}:/t2", force=True)
    way.write("crop", f"{name}:/t", f"{name}:/part", force=True)
    for source, inner in (("x.npy", "plain"), ("other.npy", "other")):
        way.write("same", source, f"{name}:/{inner}", force=True)
    way.write("project", f"{name}:/t", f"{name}:/t", force=True)
    xarray.testing.assert_equal(loaded(f"{name}:/t2").rename("t"), GRID)
    xarray.testing.assert_equal(loaded(f"{name}:/t"), GRID.max("time").T)
    assert_same(loaded(f"{name}:/part").time_2.values, loaded(f"{name}:/t2").time.values[1::2])
    assert_same([loaded(f"{name}:/{x}").values for x in ("plain", "other")], [X, X[:5, 0]])
    assert "time" not in loaded(f"{name}:/plain").dims
    assert "another path" in way.write("same", "x.npy", f"{name}:/lat", force=True, refused=True)
    with xarray.open_dataset(name, engine="zarr" if "zarr" in name else "netcdf4") as whole:
        assert whole.title == "kept"


def storage_of(name):
    if name.endswith(".h5"):
        with h5py.File(name) as file:
            filters = {key: x and x[3:] for key, x in file["t"]._filters.items() if key != "gzip"}
            return file["t"].chunks, file["t"].maxshape, file["t"].compression, filters
    if name.endswith(".nc"):
        with netCDF4.Dataset(name) as file:
            return file["t"].chunking(), file["t"].filters()
    array = zarr.open(name)["t"]
    return array.chunks, array.shards, array.compressors


def hdf5_with(**options):
    def make(name):
        with h5py.File(name, "w") as file:
            file.create_dataset("t", data=0 * X, chunks=(5, 4, 6), **options)

    return make


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.h5", hdf5_with(compression="gzip", shuffle=True, maxshape=(None, 10, 6))),
        ("a.h5", hdf5_with(**hdf5plugin.Bitshuffle())),
        ("a.h5", hdf5_with(**hdf5plugin.LZ4())),
        ("a.nc", lambda n: stored(n, encoding={"t": {"zlib": True, "chunksizes": (5, 4, 6)}})),
        (
            "a2.zarr",
            lambda n: stored(n, encoding={"t": {"chunks": (5, 4, 6), "compressors": None}}),
        ),
        (
            "a.zarr",
            lambda name: zarr.open_group(name).create_array(
                "t",
                data=X,
                chunks=(2, 5, 6),
                shards=(4, 10, 6),
                compressors=zarr.codecs.GzipCodec(),
            ),
        ),
    ],
)
def test_replacing_a_dataset_keeps_its_chunks_and_compression(name, make, way):
    make(name)
    before = storage_of(name)
    np.save("wide.npy", X.astype(float))
    for source, pipeline, expected in (
        ("x.npy", "columns", X.cumsum(0)),
        ("wide.npy", "same", None),
    ):
        way.write(pipeline, source, f"{name}:/t", force=True, **STREAMED)
        assert storage_of(name) == before
        assert_same(way.read(f"{name}:/t"), X.astype(float) if expected is None else expected)
    way.write("project", "x.npy", f"{name}:/t", force=True)
    assert_same(way.read(f"{name}:/t"), X.max(axis=0).T)


def test_a_lossy_filter_is_not_kept(way):
    hdf5_with(scaleoffset=0, compression="gzip")("a.h5")
    np.save("x.npy", X / 7)
    way.write("same", "x.npy", "a.h5:/t", force=True)
    assert_same(way.read("a.h5"), X / 7)
    assert storage_of("a.h5") == ((5, 4, 6), X.shape, "gzip", {})


def ome_tiff(name="a.ome.tif"):
    sizes = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.325, "PhysicalSizeX": 0.65}
    tifffile.imwrite(name, X, metadata={"axes": "ZYX", **sizes})


def pixels(name):
    with tifffile.TiffFile(name) as file:
        said = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        return file.series[0].axes, [said.get(f"PhysicalSize{letter}") for letter in "ZYX"], said


def hyperstack():
    said = {"axes": "TZCYX", "spacing": 2, "unit": "um", "finterval": 0.5}
    x = X.reshape(2, 3, 2, 10, 6)
    tifffile.imwrite("a.tif", x, imagej=True, resolution=(4, 8), metadata=said)
    return x


def test_an_ome_tiff_keeps_its_axes_and_pixel_sizes(way):
    ome_tiff()
    for pipeline, expected in (
        ("smooth", ("ZYX", [2, 0.325, 0.65])),
        ("crop", ("ZYX", [4, 0.325, 0.65])),
        ("project", ("YX", [None, 0.65, 0.325])),
        ("columns", ("QYX", [None, 0.325, None])),
    ):
        way.write(pipeline, "a.ome.tif", "y.ome.tif", force=True)
        assert pixels("y.ome.tif")[:2] == expected
    assert_same(tifffile.imread("y.ome.tif"), X.cumsum(axis=0))
    for out in ("y.nc", "y.h5", "y.zarr", "y.tif", "y.ome.zarr"):
        way.write("same", "a.ome.tif", out)
        way.write("same", out, "y.ome.tif", force=True)
        axes, sizes, said = pixels("y.ome.tif")
        assert (axes, said["PhysicalSizeXUnit"]) == ("ZYX", "µm")
        assert sizes == pytest.approx([2, 0.325, 0.65])
    assert loaded("y.nc").x[2] == 1.3 and loaded("y.h5").z.units == "micrometer"


def test_channels_keep_their_names_and_unknown_axes_get_none(way):
    said = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("a.ome.tif", X[:2], metadata=said)
    way.write("same", "a.ome.tif", "y.ome.tif")
    assert [each["Name"] for each in pixels("y.ome.tif")[2]["Channel"]] == ["DAPI", "GFP"]
    np.save("x.npy", x := X.reshape(2, 3, 2, 10, 6))
    way.write("same", "x.npy", "y.ome.tif", force=True)
    assert pixels("y.ome.tif")[0] == "QQQYX"
    assert_same(tifffile.imread("y.ome.tif"), x)


def test_an_imagej_hyperstack_stays_one(way):
    x = hyperstack()
    way.write("same", "a.tif", "y.tif", **STREAMED)
    with tifffile.TiffFile("y.tif") as file:
        said = file.imagej_metadata
        assert (file.series[0].axes, file.pages[0].resolution) == ("TZCYX", (4, 8))
        assert (said["spacing"], said["unit"], said["finterval"]) == (2, "um", 0.5)
        assert_same(file.asarray(), x)
    rs.pipeline(lambda x: x.astype(float)).run(rs.open("a.tif"), out="wide.tif")
    assert pixels("wide.tif")[:2] == ("TZCYX", [2, 0.125, 0.25])


def test_voxel_sizes_of_nifti_and_mrc(way):
    image = nibabel.Nifti1Image(X, np.diag([1.5, 2, 3, 1]))
    image.header.set_xyzt_units("mm")
    nibabel.save(image, "a.nii")
    mrcfile.write("a.mrc", X, voxel_size=(1.1, 1.2, 1.3))
    for source, dims, unit, z in (
        ("a.nii", "xyz", "millimeter", 3),
        ("a.mrc", "zyx", "angstrom", 1.3),
    ):
        way.write("same", source, "y.nc", force=True)
        found = loaded("y.nc")
        assert (found.dims, found.z.units, found.z[1]) == (tuple(dims), unit, z)


def image_in(name):
    yaozarrs.validate_ome_object(dict(zarr.open_group(name).attrs))
    (image,) = zarr.open_group(name).attrs["ome"]["multiscales"]
    array = zarr.open_group(name)[image["datasets"][0]["path"]]
    assert list(array.metadata.dimension_names) == [axis["name"] for axis in image["axes"]]
    return image, array


def test_an_ome_zarr_is_valid(way):
    x = hyperstack()
    way.write("same", "a.tif", "y.ome.zarr", **STREAMED)
    image, array = image_in("y.ome.zarr")
    assert array.metadata.dimension_names == tuple("tczyx")
    assert image["datasets"][0]["coordinateTransformations"][0]["scale"] == [0.5, 1, 2, 0.125, 0.25]
    assert image["axes"][-1] == {"name": "x", "type": "space", "unit": "micrometer"}
    assert_same(array[...], x.swapaxes(1, 2))
    for rank in (2, 3, 4, 5):
        np.save("x.npy", part := x[(0,) * (5 - rank)])
        way.write("same", "x.npy", "y.ome.zarr", force=True)
        assert_same(image_in("y.ome.zarr")[1][...], part)
    way.write("mask", "y.ome.zarr", "y.ome.zarr:/mask", force=True)
    assert_same([image_in("y.ome.zarr")[1][...], way.read("y.ome.zarr")], [x, x])
    assert "level" in way.write("same", "x.npy", "y.ome.zarr:/0", force=True, refused=True)
    np.save("x.npy", X[0, 0])
    assert "two or three axes" in way.write("same", "x.npy", "line.ome.zarr", refused=True)


@pytest.mark.parametrize("out", ["y.fits", "y.nii", "y.mat:/v", "y.svs", "y.zarr.zip", "y*.tif"])
def test_formats_that_are_only_read(out, way):
    assert "only read" in way.write("same", "x.npy", out, refused=True)


def test_paths_and_arrays_nest_like_the_result(folder):
    pipeline = rs.pipeline(lambda x: {"a": x + 1, "b": (x, x.max()), "c": x - 1, "d": x.min()})
    out = {"a": folder / "a.npy", "b": "b.h5", "c": np.empty_like(X), "d": None}
    result = pipeline.run(X, out=out).result
    assert result["b"] == ("b.h5:/0", "b.h5:/1") and result["c"] is out["c"]
    assert_same([rs.open(result["a"])[:], rs.open(result["b"][1])[()]], [X + 1, X.max()])
    with pytest.raises(rs.FileError, match="overwrite=True"):
        pipeline.run(0 * X, out=out)
    assert_same([out["c"], np.load("a.npy")], [X - 1, X + 1])
    pipeline.run(0 * X, out=out, overwrite=True)
    assert (np.load("a.npy") == 1).all()


@pytest.mark.parametrize("out", ["y.npy", "y.h5", "y.nc", "y.zarr", "y.ome.zarr", "y.tif", "y/"])
def test_a_failed_run_leaves_the_old_file_whole(out, folder):
    rs.pipeline(np.copy).run(X, out=out)
    failing = rs.kernel(lambda x: x + 1 // int(x.max() < 99), split=0, returns=lambda x: x)
    (x := X.copy())[-1] = 99
    with pytest.raises(ZeroDivisionError) as caught:
        rs.pipeline(failing, overwrite=True, **STREAMED).run(x, out=out)
    assert "no file was changed" in notes(caught.value) and len(left()) == 3
    assert_same(rs.open(out)[:], X)


def test_a_path_never_takes_an_input_with_it(folder):
    same = rs.pipeline(lambda x: x + 0, overwrite=True)
    for name in ("a.h5", "a.nc", "a.zarr"):
        stored(name)
    with h5py.File("a.h5") as file, xarray.open_dataset("a.nc") as data:
        group = zarr.open("a.zarr")
        lazy = xarray.open_mfdataset(["a.nc"]).t
        for source, out in (
            (file["t"], "a.h5"),
            (data.t, "a.nc"),
            (lazy, "a.nc"),
            (group["t"], "a.zarr"),
        ):
            with pytest.raises(rs.FileError, match="would delete an input"):
                same.run(source, out=out)
    with h5py.File("a.h5", "r+"), pytest.raises(rs.FileError, match="open for writing"):
        same.run(X, out="a.h5:/new")
    os.mkdir("scan")
    np.save("scan/0.npy", X)
    for source, out in (
        ("x.npy", np.load("x.npy", mmap_mode="r+")),
        ("scan", np.load("scan/0.npy", mmap_mode="r+")[None]),
        ("a.zarr:/t", zarr.open("a.zarr", mode="r+")["t"]),
    ):
        with pytest.raises(rs.InputError, match="overlaps"):
            same.run(rs.open(source), out=out)


def by_closure(z):
    return dask.delayed(lambda at: z[at : at + 1])


def by_name(z):
    return lambda at: dask.delayed(zarr.load)("z.zarr")[at : at + 1]


@pytest.mark.parametrize("options", [STREAMED, {"strategy": "cpu", "chunk_bytes": 500}])
@pytest.mark.parametrize("work", [lambda x: rs.ndimage.maximum_filter(x, 5), lambda x: x])
@pytest.mark.parametrize("reader", [by_closure, by_name])
def test_a_sink_behind_an_opaque_dask_graph(reader, work, options, folder, monkeypatch):
    monkeypatch.setattr("residency.io.boxes._BLOCK_BYTES", 240)
    z = zarr.create_array("z.zarr", data=X, chunks=(1, 10, 6))
    frames = [da.from_delayed(reader(z)(at), (1, 10, 6), "f4") for at in reversed(range(12))]
    rs.pipeline(work, **options).run(da.concatenate(frames), out=z)
    assert_same(z[...], work(X[::-1]))


def test_a_sink_inside_a_delayed_is_refused(folder):
    z = zarr.create_array("z.zarr", data=X)
    with pytest.raises(rs.InputError, match="overlaps"):
        rs.pipeline(np.copy).run(da.from_delayed(dask.delayed(z)[:], X.shape, "f4"), out=z)


def test_a_file_of_an_ome_set_is_not_replaced(way):
    uuids = [f"urn:uuid:{uuid.uuid4()}" for _ in range(2)]
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1"><UUID FileName="{t}.ome.tif">{each}</UUID>'
        "</TiffData>"
        for t, each in enumerate(uuids)
    )
    sizes = 'DimensionOrder="XYZCT" Type="float" SizeX="6" SizeY="10" SizeZ="1" SizeC="1" SizeT="2"'
    for t, each in enumerate(uuids):
        text = f'<?xml version="1.0"?><OME UUID="{each}"><Image><Pixels {sizes}>{planes}</Pixels>'
        tifffile.imwrite(f"{t}.ome.tif", X[t], description=f"{text}</Image></OME>", metadata=None)
    assert "an input" in way.write("mask", "0.ome.tif", "1.ome.tif", force=True, refused=True)
    assert_same([way.read("0.ome.tif"), way.read("?.ome.tif")], [X[:2], X[:2]])


def test_an_array_of_a_store_may_be_named_by_its_folder(way):
    packing = {"t": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    GRID.to_zarr("store", encoding=packing)
    way.write("project", "store/t", "store/t", force=True)
    xarray.testing.assert_equal(xarray.load_dataarray("store", engine="zarr"), GRID.max("time").T)


@pytest.mark.parametrize("name", ["b.nc", "b.h5", "b.zarr"])
def test_groups_keep_the_dimensions_that_they_inherit(name, way):
    stored("a.nc")
    own = xarray.Dataset({"u": ("time", X[:, 0, 0]), "v": ("lon", np.ones(4))})
    tree = xarray.DataTree.from_dict({"/": GRID.time.to_dataset(name="when"), "/g": own})
    engine = "zarr" if "zarr" in name else "netcdf4"
    tree.to_zarr(name) if "zarr" in name else tree.to_netcdf(name, engine=engine)
    way.write("crop", "a.nc", f"{name}:/g/part", force=True)
    way.write("same", "a.nc", f"{name}:/all", force=True)
    with xarray.open_datatree(name, engine=engine) as found:
        xarray.testing.assert_equal(found["g"].u, tree["g"].u)
        assert found["g"].part.dims == ("time_2", "lat", "lon_2")
        assert found["all"].dims == ("time", "lat_2", "lon_2")


@pytest.mark.parametrize("inner", ["t", "new"])
def test_a_netcdf_file_can_still_be_appended_to(inner, way):
    data = GRID.drop_vars("time").to_dataset().assign(u=GRID.variable)
    stored("a.nc", data.assign_attrs(by=b"M\xe9t\xe9o"), unlimited_dims=["time"])
    way.write("mask", "a.nc:/t", f"a.nc:/{inner}", force=True)
    with netCDF4.Dataset("a.nc", "a") as file:
        assert file[inner].dimensions == GRID.dims
        assert file.getncattr("by", encoding="latin-1") == "Météo"
        file[inner][12] = 1
    assert np.isnan(loaded("a.nc:/u")[12]).all()


def test_a_nested_level_keeps_its_scale_and_no_origin_is_made_up(folder):
    moves = [{"type": "scale", "scale": [2, 2]}, {"type": "translation", "translation": [9, 9]}]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    level = {"path": "scale0/image", "coordinateTransformations": moves}
    said = {"ome": {"multiscales": [{"axes": axes, "datasets": [level]}]}}
    zarr.create_group("a.zarr", attributes=said).create_array("scale0/image", data=X[0])
    rs.pipeline(lambda x: x[1:] - x[:-1]).run(rs.open("a.zarr"), out="y.nc")
    assert loaded("y.nc").x[1] == 11 and "y" not in loaded("y.nc").coords
    with pytest.raises(rs.FileError, match="level"):
        rs.pipeline(np.copy, overwrite=True).run(X, out="a.zarr:/scale0/image")


@pytest.mark.parametrize("index", [np.s_[:1], np.s_[..., :1]])
def test_a_labelled_tiff_keeps_axes_of_length_one(index, folder):
    ome_tiff()
    os.mkdir("run [1]")
    place = rs.pipeline(lambda x: x[index]).run(rs.open("a.ome.tif"), out="run [1]/y.tif").result
    assert_same([tifffile.imread([place]), rs.open(place)[:]], [X[index], X[index]])


def test_coordinates_that_no_file_holds_leave_their_names(folder):
    data = GRID.assign_coords(time=pd.date_range("2020", periods=12, tz="UTC"))
    data.lat.attrs["periodic"] = False
    rs.pipeline(abs).run(data.groupby_bins("lon", 2).mean(), out="y.nc")
    assert set(loaded("y.nc").dims) == {"time", "lat", "lon_bins"}
