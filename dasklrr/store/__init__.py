"""The run store: a zarr group that holds each completed stage of a job. See docs/store.md.

The files are written and read directly, in zarr's format. A chunk then costs one checksum and one
system call, and a missing chunk is an error, whereas zarr would return its fill value.
"""
