"""Finds and reads a pretrained model's files, in a folder or on Hugging Face."""

import json
from pathlib import Path

import huggingface_hub
from tokenizers import Tokenizer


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


def read_json(model, filename):
    try:
        content = json.loads(model_file(model, filename).read_bytes())
    except ValueError as error:
        raise ValueError(f"the {filename} of {model} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"the {filename} of {model} is not a JSON object")
    return content


def read_tokenizer(model):
    text = json.dumps(read_json(model, "tokenizer.json"))
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(f"the tokenizer.json of {model} is not a tokenizer: {error}") from None
