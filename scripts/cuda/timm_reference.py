#!/usr/bin/env python3
"""Writes what timm itself computes for its pretrained ResNets, for worker-cuda's tests.

    pip install timm
    scripts/cuda/timm_reference.py

The outputs are committed, so that the tests need the weights but not PyTorch.
"""

from pathlib import Path

import numpy as np
import timm
import torch

FIXTURES = Path(__file__).resolve().parents[2] / "worker-cuda" / "tests" / "fixtures"


def image() -> torch.Tensor:
    """The tests' `image(0)`: a pattern that both languages compute exactly."""
    index = np.arange(3 * 224 * 224, dtype=np.int64)
    level = (index % 224 * (index // 224) // 7 + index * index % 61) % 256
    return torch.from_numpy((level - 128) / 64).float().reshape(1, 3, 224, 224)


def main() -> None:
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        with torch.inference_mode():
            logits = timm.create_model(name, pretrained=True).eval()(image())[0]
        header = f"# {name}, by timm {timm.__version__} and PyTorch {torch.__version__} in fp32\n"
        lines = "".join(f"{logit:.9g}\n" for logit in logits.tolist())
        (FIXTURES / f"{name}.txt").write_text(header + lines)


if __name__ == "__main__":
    main()
