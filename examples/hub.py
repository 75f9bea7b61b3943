"""Finds a pretrained model's files, in a folder or on Hugging Face."""

from pathlib import Path

import huggingface_hub


def model_file(model, filename):
    """The path of one file of a model, which is a folder or a name such as `openai-community/gpt2`."""
    if Path(model).is_dir():
        if not (path := Path(model, filename)).is_file():
            raise FileNotFoundError(f"the folder {model} has no {filename}")
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise FileNotFoundError(
            f"{model} is no folder, and Hugging Face did not give its {filename}: {cause}"
        ) from None
