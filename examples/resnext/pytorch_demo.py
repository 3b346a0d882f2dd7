"""Measures the inference throughput of ResNeXt-50, summed over the replicas. See docs/examples.md.

podrun run -n 2 python pytorch_demo.py --batch-size 8 --available-memory-proportion 0.5
"""

import time

import torch
from torch import Tensor, nn
from torchvision.models import resnext50_32x4d

import podrun.torch


def classify(model: nn.Module, images: Tensor) -> tuple[dict[str, Tensor], int]:
    scores = model(images.contiguous(memory_format=torch.channels_last))
    return {"confidence": scores.softmax(1).amax(1).sum()}, len(images)


def main() -> None:
    parser = podrun.ArgumentParser(description="Images per second of ResNeXt-50, on random data.")
    parser.add_argument("--batch-size", type=int, default=8, help="images of one replica at once")
    parser.add_argument(
        "--available-memory-proportion",
        type=float,
        default=0.6,
        help="the share of a device's memory for activations; a batch is cut into pieces that fit",
    )
    parser.add_argument("--iterations", type=int, default=3, help="batches that are timed")
    parser.add_argument("--warm-up", type=int, default=1, help="batches before those")
    parser.add_argument("--num-replicas", type=int, help="without a launcher")
    options = parser.parse_args()
    size, proportion = options.batch_size, options.available_memory_proportion
    if min(size, options.iterations, options.warm_up) < 1:
        parser.error("--batch-size, --iterations and --warm-up must be at least 1")
    if not 0 < proportion <= 1:
        parser.error("--available-memory-proportion must be above 0, and at most 1")

    try:
        job = podrun.torch.init(options.num_replicas)
    except ValueError as error:
        parser.error(str(error))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = resnext50_32x4d().eval().to(device, memory_format=torch.channels_last)
    replicas = podrun.torch.Replicas(model, available_memory_proportion=proportion)
    total = size * job.num_replicas
    images = torch.randn(3, 224, 224, generator=torch.Generator().manual_seed(0))
    (batch,) = podrun.torch.Loader([images] * total, global_batch_size=total, micro_batch_size=size)

    # Each call ends only when all instances have ended theirs.
    replicas.evaluate(classify, [batch] * options.warm_up)
    start = time.perf_counter()
    replicas.evaluate(classify, [batch] * options.iterations)
    throughput = options.iterations * total / (time.perf_counter() - start)
    job.report(throughput=throughput)
    if job.instance == 0:
        print(f"bs:{size},amp:{proportion},mean_throughput:{throughput:.1f}")


if __name__ == "__main__":
    main()
