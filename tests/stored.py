"""Arrays as people store them, and a stand-in that records how it is used."""

import itertools
import threading

import h5py
import netCDF4
import numpy as np
import xarray
import zarr

import residency as rs

_names = itertools.count()


class Sliced:
    """Only a shape, a dtype and slicing. `hook` is called with each box before it is moved."""

    def __init__(self, array, chunks=None, hook=None):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.boxes, self.hook, self._busy = [], hook, threading.Lock()
        if chunks is not None:
            self.chunks = chunks

    def __getitem__(self, index):
        self._note(index)
        return self.array[index]

    def __setitem__(self, index, value):
        self._note(index)
        self.array[index] = value

    def _note(self, index):
        assert self._busy.acquire(blocking=False), "Two threads are in one source."
        try:
            index = index if isinstance(index, tuple) else (index,)
            padded = itertools.zip_longest(self.shape, index, fillvalue=slice(None))
            box = tuple(range(length)[part] for length, part in padded)
            if self.hook:
                self.hook(box)
            self.boxes.append(box)
        finally:
            self._busy.release()

    @property
    def moved(self):
        """How many times each element was."""
        times = np.zeros(self.shape, int)
        for box in self.boxes:
            times[np.ix_(*box)] += 1
        return times


def odd_chunks(shape):
    return tuple(min(step, max(n, 1)) for step, n in zip((7, 4, 3, 2), shape, strict=False))


def in_memmap(x, folder, order="C"):
    path = folder / f"{next(_names)}.npy"
    array = np.lib.format.open_memmap(path, "w+", x.dtype, x.shape, fortran_order=order == "F")
    array[...] = x
    return array


def in_hdf5(x, folder, **options):
    file = h5py.File(folder / f"{next(_names)}.h5", "w")
    return file.create_dataset("x", data=x, **options if x.ndim and x.size else {})


def in_zarr(x, folder, **options):
    path = folder and folder / f"{next(_names)}.zarr"
    options = {"chunks": odd_chunks(x.shape), **options}
    array = zarr.create_array(path or {}, shape=x.shape, dtype=x.dtype, **options)
    array[...] = x
    return array


def in_netcdf(x, folder, **options):
    file = netCDF4.Dataset(folder / f"{next(_names)}.nc", "w")
    axes = [file.createDimension(f"d{at}", length).name for at, length in enumerate(x.shape)]
    variable = file.createVariable("x", x.dtype, axes, **options)
    if x.size:
        variable[...] = x
    return variable


def in_xarray(x, folder):
    variable = in_netcdf(x, folder, chunksizes=odd_chunks(x.shape) if x.size else None)
    path = variable.group().filepath()
    variable.group().close()
    return rs.open(xarray.open_dataset(path, cache=False)["x"])


#: Each makes a writable array with these contents.
SINKS = {
    "array": lambda x, folder: x.copy(),
    "strided": lambda x, folder: np.stack([x, x], -1)[..., 0],
    "big-endian": lambda x, folder: x.astype(x.dtype.newbyteorder(">")),
    "memmap": in_memmap,
    "Fortran memmap": lambda x, folder: in_memmap(x, folder, "F"),
    "HDF5": in_hdf5,
    "big-endian HDF5": lambda x, folder: in_hdf5(x.astype(x.dtype.newbyteorder(">")), folder),
    "chunked HDF5": lambda x, f: in_hdf5(x, f, chunks=odd_chunks(x.shape), compression="gzip"),
    "Zarr": in_zarr,
    "sharded Zarr": lambda x, f: in_zarr(x, f, shards=[2 * n for n in odd_chunks(x.shape)] or None),
    "raw Zarr in memory": lambda x, folder: in_zarr(x, None, compressors=None),
    "netCDF": in_netcdf,
    "sliced": lambda x, folder: Sliced(x.copy()),
}
SOURCES = {**SINKS, "xarray": in_xarray}


def contents(array):
    found = np.asarray(array.array if isinstance(array, Sliced) else array[...])
    return found.astype(found.dtype.newbyteorder("="))
