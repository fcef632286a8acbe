"""Downloads the encoder, and writes the token ids of each line of a text file as loadgen's input data.

python prepare.py sentences.txt > sentences.json
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

hf_hub_download(REPOSITORY, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
sentences = Path(sys.argv[1]).read_text().splitlines()
ids = [tokenizer.encode(sentence, padding=None).ids for sentence in sentences]
print(json.dumps({"data": [{"input_ids": {"content": each, "shape": [len(each)]}} for each in ids]}))
