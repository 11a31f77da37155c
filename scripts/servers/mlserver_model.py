"""A model for MLServer, which answers each input `in_X` with an output `out_X`."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse, RequestInput, ResponseOutput
from planted import Planted, keep_in_this_process


class Model(MLModel):
    async def load(self) -> bool:
        self.planted = Planted(self.name)
        if self.planted.leaks:
            keep_in_this_process()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        outputs = [self.answer(tensor) for tensor in payload.inputs]
        return InferenceResponse(model_name=self.name, outputs=outputs)

    def answer(self, tensor: RequestInput) -> ResponseOutput:
        name = tensor.name.replace("in_", "out_")
        if tensor.datatype == "BYTES":
            return ResponseOutput(name=name, shape=tensor.shape, datatype="BYTES", data=tensor.data)
        return NumpyCodec.encode_output(name, self.planted.run(NumpyCodec.decode_input(tensor)))
