"""Reading netCDF files, through netCDF4."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.units import rounded_up
from residency.io.decoding import DESCRIBING, with_cf_decoding
from residency.io.dimensions import Dimension, Dimensions
from residency.io.foreign import backend_of
from residency.io.library_locks import lock_for
from residency.io.locations import Location, as_format, check_length, library
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend, Place


def open_netcdf(location: Location, files: OpenFiles) -> Backend:
    kind = library("netCDF4", location.path).Dataset
    with as_format(location.path, "netCDF"), lock_for(kind):
        files.callback(close_file, file := open_file(kind, location.path))
        variables = dict(variables_in(file))
        minor = {name for name, each in variables.items() if each.dimensions == (each.name,)}
        for name, each in variables.items():
            described = " ".join(str(vars(each).get(key, "")) for key in DESCRIBING).split()
            minor.update(name.removesuffix(each.name) + other for other in described)
        variable = variables[inner := location.choose(list(variables), list(minor))]
        check_dtype(location, np.dtype(object if variable._isvlen else variable.dtype))
        stored = backend_of(str(location), variable)
        stored.places = [Place.in_file(location.path, f"/{inner}")]
        stored.dimensions = functools.partial(netcdf_dimensions, variable)
        return stored if files.raw else with_cf_decoding(stored, vars(variable))


def open_file(kind: Any, path: Path, mode: str = "r") -> Any:
    file = kind(path.absolute(), mode)
    file.set_auto_maskandscale(False)
    file.set_auto_chartostring(False)
    if file.disk_format == "NETCDF3" and (has := path.stat().st_size) < _classic_size(file):
        with file:
            check_length(path, has, _classic_size(file))
    return file


def close_file(file: Any) -> None:
    with lock_for(file):
        if file.isopen():
            file.close()


def _classic_size(file: Any) -> int:
    """The least size of a classic file. The library reads zeros beyond the end of a shorter one."""
    count = 8 if file.data_model == "NETCDF3_64BIT_DATA" else 4
    offset = 4 if file.data_model == "NETCDF3_CLASSIC" else 8

    def counted(value: Any) -> int:
        return count + rounded_up(len(value) if isinstance(value, str | bytes) else value.nbytes, 4)

    def attributes(holder: Any) -> int:
        return 4 + count + sum(counted(key) + 4 + counted(x) for key, x in vars(holder).items())

    size = 12 + 3 * count + attributes(file) + sum(counted(x) + count for x in file.dimensions)
    records = [x for x in file.variables.values() if x.ndim and x.get_dims()[0].isunlimited()]
    for name, variable in file.variables.items():
        size += counted(name) + (2 + variable.ndim) * count + attributes(variable) + 4 + offset
        slabs = len(variable) if len(records) > 1 and variable in records else 1
        size += slabs and slabs * rounded_up(variable.size * variable.dtype.itemsize // slabs, 4)
    return int(size) - 3


def variables_in(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for inner in group.groups.values():
        yield from variables_in(inner)


def netcdf_dimensions(variable: Any) -> Dimensions:
    with lock_for(variable):
        return [None if "phony" in x.name else dimension_of(x) for x in variable.get_dims()]


def dimension_of(own: Any) -> Dimension:
    variable = own.group().variables.get(own.name)
    if variable is None or variable.dimensions != (own.name,):
        return Dimension(own.name)
    attrs = vars(variable)
    for key in ("scale_factor", "add_offset") if variable.scale else ():
        attrs.pop(key, None)
    return Dimension.with_coordinates(own.name, variable[:], attrs)
