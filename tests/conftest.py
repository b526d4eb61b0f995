import gc
import os

import torch
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_OFFLINE"] = "1"  # Hugging Face's libraries read it once, when they are imported
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The imported libraries hold a million objects, which every search for garbage would otherwise visit."""
    gc.freeze()
