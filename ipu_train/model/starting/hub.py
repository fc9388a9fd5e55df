"""Fetching a model's tensors from Hugging Face."""

from __future__ import annotations

import numpy as np

from ipu_train.errors import UserError


def download(repository: str) -> dict[str, np.ndarray]:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError:
        raise UserError(
            'init-from imagenet needs an extra: pip install ".[pretrained]" in the checkout.'
        ) from None
    try:
        path = hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's errors share no base with its HTTP client's.
        raise UserError(
            f"Cannot download {repository} from Hugging Face ({type(error).__name__}). Fetch it on "
            "a connected machine, and point HF_HOME at a copy of that machine's cache."
        ) from None
    return dict(load_file(path))
