"""A model for Triton's Python backend, which answers each input `in_X` with an output `out_X`."""

from typing import Any

import triton_python_backend_utils as triton
from planted import Planted, keep_in_a_stray_process


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.planted = Planted(arguments["model_name"])
        if self.planted.leaks:
            keep_in_a_stray_process()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            triton.InferenceResponse([self.answer(tensor) for tensor in request.inputs()])
            for request in requests
        ]

    def answer(self, tensor: Any) -> Any:
        if tensor.name() == "unwanted":
            raise ValueError("an optional input was sent")
        name = tensor.name().replace("in_", "out_")
        return triton.Tensor(name, self.planted.run(tensor.as_numpy()))
