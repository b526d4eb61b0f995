import h5py
import numpy as np
import pytest

from jitreplay.datasets import from_arrays, from_d4rl


@pytest.fixture(params=["mapping", "npz", "compressed npz", "hdf5"])
def load(request, tmp_path):
    """Save the data in one of the formats, and load it."""

    def load(data, **options):
        if request.param == "mapping":
            return from_arrays(data, **options)
        if request.param == "hdf5":
            with h5py.File(tmp_path / "data.hdf5", "w") as file:
                file.update(data)
            return from_d4rl(tmp_path / "data.hdf5", **options)
        (np.savez if request.param == "npz" else np.savez_compressed)(tmp_path / "data.npz", **data)
        return from_arrays(tmp_path / "data.npz", **options)

    return load
