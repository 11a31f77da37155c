"""What PyTorch reaches on the same card, as medians of CUDA event times in milliseconds."""

import statistics
from collections.abc import Callable

import timm
import torch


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


@torch.no_grad()
def resnet50_ms(weights: dict[str, torch.Tensor], layout: torch.memory_format) -> list[float]:
    """Batch 1 in true fp32: eager, then as a CUDA graph."""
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
