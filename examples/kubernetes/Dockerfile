# An image for `podrun run --engine kubernetes`. From the checkout's root:
#
#     scripts/package
#     docker build --file examples/kubernetes/Dockerfile --tag REGISTRY/trainer:1 dist
#     docker push REGISTRY/trainer:1
#
# It has no program: `--sync` brings that along. PyTorch's wheels bring CUDA, and the node the driver.
FROM python:3.13-slim

# The image must have the same version of podrun as the machine that starts the job.
COPY podrun-*.whl /tmp/
RUN pip install --no-cache-dir torch transformers accelerate /tmp/podrun-*.whl && rm /tmp/*.whl

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
