"""What PyTorch reaches on the same card, from medians of CUDA event times."""

import statistics
from collections.abc import Callable

import torch

SIDE = 8192
COPY_BYTES = 1 << 30


def median_ms(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(2 * repeats):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin.record()
        run()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end))
    return statistics.median(times[repeats:])


def pinned_copy_ms(size: int) -> float:
    host = torch.randint(256, (size,), dtype=torch.uint8).pin_memory()
    device = torch.empty_like(host, device="cuda")
    return median_ms(lambda: device.copy_(host, non_blocking=True), 50)


def matmul_tflop_s(dtype: torch.dtype) -> float:
    """cuBLAS for some seconds, so that it too meets the power cap. Only this layout suits fp8."""
    left, right = (torch.randn(SIDE, SIDE, device="cuda").to(dtype) for _ in range(2))
    one = torch.ones((), device="cuda")

    def multiply() -> None:
        for _ in range(20):
            if dtype.itemsize == 2:
                torch.mm(left, right.t())
            else:
                torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.bfloat16)

    return 20 * 2 * SIDE**3 / 1e9 / median_ms(multiply, 100)


def device_copy_gb_s() -> float:
    """Reads and writes both count, as in the memory test."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * COPY_BYTES / 1e6 / median_ms(lambda: target.copy_(source), 50)


def pinned_copy_gb_s() -> float:
    """The slower way, as in the PCIe test."""
    host = torch.empty(COPY_BYTES, dtype=torch.uint8).pin_memory()
    device = torch.empty_like(host, device="cuda")
    to_host_ms = median_ms(lambda: host.copy_(device, non_blocking=True), 10)
    to_device_ms = median_ms(lambda: device.copy_(host, non_blocking=True), 10)
    return COPY_BYTES / 1e6 / max(to_host_ms, to_device_ms)


RATES: dict[str, Callable[[], float]] = {
    "bf16": lambda: matmul_tflop_s(torch.bfloat16),
    "fp16": lambda: matmul_tflop_s(torch.float16),
    "fp8": lambda: matmul_tflop_s(torch.float8_e4m3fn),
    "memory": device_copy_gb_s,
    "pcie": pinned_copy_gb_s,
}


@torch.no_grad()
def resnet50_ms(weights: dict[str, torch.Tensor], layout: torch.memory_format) -> list[float]:
    """Batch 1 in true fp32: eager, then as a CUDA graph."""
    import timm  # The burn-in tests need none.

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    model = timm.create_model("resnet50").eval()
    model.load_state_dict(weights)
    model = model.to("cuda", memory_format=layout)
    image = torch.randn(1, 3, 224, 224).to("cuda", memory_format=layout)
    eager = median_ms(lambda: model(image), 100)

    # PyTorch wants a warm-up on the stream that it captures.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        model(image)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        model(image)
    return [eager, median_ms(graph.replay, 100)]


def best_resnet50_ms(weights: dict[str, torch.Tensor]) -> list[float]:
    """Each in whichever memory layout is faster."""
    layouts = (torch.contiguous_format, torch.channels_last)
    return [min(times) for times in zip(*(resnet50_ms(weights, layout) for layout in layouts))]
