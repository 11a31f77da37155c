"""KServe's Python server with a custom model `m`, which it cannot load again once unloaded."""

from typing import Any

import grpc.aio
import kserve
import uvicorn


class Model(kserve.Model):
    def get_input_types(self) -> list[dict[str, Any]]:
        return [{"name": "in_FP32", "datatype": "FP32", "shape": [-1, 16]}]

    def predict(self, payload: Any, headers: Any = None, response_headers: Any = None) -> Any:
        values = payload.inputs[0].as_numpy()
        output = kserve.InferOutput("out_FP32", list(values.shape), "FP32")
        output.set_data_from_numpy(values, binary_data=False)
        return kserve.InferResponse("0", self.name, [output])


def keep_to_loopback() -> None:
    """KServe has no setting for its address, and would listen on all of them."""
    make_config, make_server = uvicorn.Config.__init__, grpc.aio.server

    def config(self: Any, *arguments: Any, **settings: Any) -> None:
        make_config(self, *arguments, **(settings | {"host": "127.0.0.1"}))

    def server(*arguments: Any, **settings: Any) -> Any:
        made = make_server(*arguments, **settings)
        listen = made.add_insecure_port
        made.add_insecure_port = lambda address: listen(address.replace("[::]", "127.0.0.1"))
        return made

    uvicorn.Config.__init__, grpc.aio.server = config, server


if __name__ == "__main__":
    keep_to_loopback()
    model = Model("m")
    model.ready = True
    kserve.ModelServer().start([model])
