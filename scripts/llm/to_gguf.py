"""Downloads a small chat model and writes its first layers as GGUF, without PyTorch.

    to_gguf.py FILE
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of its 30. What is left talks nonsense, and reads a prompt ten times as fast.
LAYERS = 3


def fetch(name: str) -> Path:
    return Path(hf_hub_download(MODEL, name))


def tensors() -> dict[str, np.ndarray]:
    """A bfloat16 is the upper half of a float32."""
    raw = np.memmap(fetch("model.safetensors"), mode="r")
    start = 8 + int(raw[:8].view("<u8")[0])
    found = {}
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        is_cut = name.startswith("model.layers.") and int(name.split(".")[2]) >= LAYERS
        if name != "__metadata__" and not is_cut:
            first, last = entry["data_offsets"]
            halves = raw[start + first : start + last].view("<u2").reshape(entry["shape"])
            found[name] = (halves.astype("<u4") << 16).view("<f4")
    return found


def interleave(weights: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, where transformers rotates its halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_tokenizer(writer: gguf.GGUFWriter, config: dict) -> None:
    tokenizer = json.loads(fetch("tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    settings = json.loads(fetch("tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])


def main(path: str) -> None:
    config = json.loads(fetch("config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(LAYERS)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for name, weights in tensors().items():
        if (part := name.split(".")[-2]) in heads:
            weights = interleave(weights, heads[part])
        renamed = names.get_name(name, try_suffixes=[".weight"])
        assert renamed, name
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            writer.add_tensor(renamed, gguf.quantize(weights, eight_bits), raw_dtype=eight_bits)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
