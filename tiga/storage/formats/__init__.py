"""The file formats: the `.gfg` store, snapshots, `.npy` and Zarr."""
