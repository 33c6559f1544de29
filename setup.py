"""Builds the relay. Without a C compiler, the package is installed without it."""

from setuptools import Extension, setup

# It is loaded through ctypes and uses nothing of Python's, so one build serves every version.
RELAY = Extension(
    "residency.devices._relay",
    ["residency/devices/relay.c"],
    extra_compile_args=["-O2", "-std=gnu11", "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,
    py_limited_api=True,
)

setup(ext_modules=[RELAY], options={"bdist_wheel": {"py_limited_api": "cp311"}})
