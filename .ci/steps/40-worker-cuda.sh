# The committed PTX is current and assembles, and the worker's outputs for pretrained weights are timm's own.
tools=target/worker-cuda-tools
[ -x "$tools/bin/pip" ] || python3 -m venv "$tools"
"$tools/bin/pip" install --quiet nvidia-cuda-nvrtc-cu12==12.1.105 nvidia-cuda-nvcc huggingface_hub
command -v c++ >/dev/null || { apt-get update -qq && apt-get install -qq -y g++; }

"$tools/bin/python" scripts/cuda/build_ptx.py --check
"$tools/bin/python" -B scripts/cuda/assemble_ptx.py

export WEIGHTS=$PWD/target/timm-weights
for model in resnet18.a1_in1k resnet50.a1_in1k; do
    "$tools/bin/hf" download --quiet "timm/$model" model.safetensors --local-dir "$WEIGHTS/$model"
done
# With the whole workspace's features, so that the first step's build is reused.
cargo test --locked --workspace --test on_stand_in -- --ignored --show-output
