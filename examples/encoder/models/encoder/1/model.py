"""all-MiniLM-L6-v2 on one CPU thread: token ids in, a sentence's embedding out."""

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb
from huggingface_hub import hf_hub_download


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        weights = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_files_only=True)
        self.session = onnxruntime.InferenceSession(weights, options)

    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(request, "input_ids").as_numpy() for request in requests]
        longest = max(each.shape[1] for each in inputs)  # Lengths differ only under allow_ragged_batch.
        ids = np.concatenate([np.pad(each, ((0, 0), (0, longest - each.shape[1]))) for each in inputs])
        mask = (ids != 0).astype(np.int64)  # Token 0 is padding.
        (tokens,) = self.session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        sums = (tokens * mask[..., None].astype(np.float32)).sum(axis=1)
        embeddings = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
        each = np.split(embeddings, np.cumsum([len(rows) for rows in inputs])[:-1])
        return [pb.InferenceResponse([pb.Tensor("embedding", rows)]) for rows in each]
