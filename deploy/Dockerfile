# From the repository's root: docker build --file deploy/Dockerfile --tag stressctl .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package stressctl --package worker-cuda

FROM debian:bookworm-slim
# For the scripts that list nodes.
RUN apt-get update && apt-get install -y --no-install-recommends kubernetes-client && rm -rf /var/lib/apt/lists
COPY deploy/kubernetes/*.sh /usr/local/bin/
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/stressctl /source/target/release/worker-cuda /usr/local/bin/
# These have NVIDIA's runtime, or Enroot, mount the host's driver. The image needs no CUDA.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
ENTRYPOINT ["stressctl"]
