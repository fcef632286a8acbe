import kserve
from doubling import SHAPES, double, tensors


class Doubling(kserve.Model):
    def __init__(self, name):
        super().__init__(name)
        self.ready = True

    def get_input_types(self):
        return tensors(self.name, "IN")

    def get_output_types(self):
        return tensors(self.name, "OUT")

    async def predict(self, payload, headers=None):
        values = double(payload.inputs[0].as_numpy())
        output = kserve.InferOutput("OUT", list(values.shape), "FP32")
        output.set_data_from_numpy(values, binary_data=payload.use_binary_outputs)
        return kserve.InferResponse(
            payload.id or "",
            self.name,
            [output],
            use_binary_outputs=payload.use_binary_outputs,
            requested_outputs=payload.request_outputs,
        )


if __name__ == "__main__":
    kserve.ModelServer().start([Doubling(name) for name in SHAPES])
