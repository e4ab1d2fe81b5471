"""The memory that XLA plans for the main operations on an H100, at sizes that fill one.

`python -m bench.h100` compiles them on a machine without a GPU. Nothing is run, so it shows no time
and no number. It needs `pip install "jax[cuda13]"`, with the newest JAX.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import jax
import numpy as np
from jax.experimental import topologies

import kmjax as km
from kmjax._runtime import limits, policy

H100 = """gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 85049802752
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 minor: 0 } }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 22 } runtime_version { major: 13 minor: 0 }
device_description_str: "NVIDIA H100 80GB HBM3" """
# By default, JAX takes three quarters of a device's memory.
USABLE_BYTES = 0.75 * 85049802752

RBF = km.RBF()
SUM = km.RBF(np.ones(20)) + km.Matern() * km.Linear()
evidence = lambda X: km.log_marginal_likelihood(RBF, X, X[:, 0], 0.1)
# Each job is a function of the points, and their shape.
JOBS = {
    "gram": (lambda X: km.gram(RBF, X), (100_000, 20)),
    "gram of three kernels": (lambda X: km.gram(SUM, X), (100_000, 20)),
    "log_gram": (lambda X: km.log_gram(RBF, X), (50_000, 20)),
    "distance": (lambda X: km.distance(RBF, X), (50_000, 20)),
    "gradient_gram": (lambda X: km.gradient_gram(RBF, X), (7_000, 8)),
    "matvec": (lambda X: km.matvec(RBF, X, X[:, 0]), (2_000_000, 20)),
    "nearest, 1,000 queries": (lambda X: km.nearest(RBF, X[:1000], X), (500_000, 64)),
    "evidence": (evidence, (40_000, 20)),
    "gradient of the evidence": (jax.grad(evidence), (40_000, 20)),
    "regress": (lambda X: km.regress(RBF, X, X[:, 0], 0.1), (40_000, 20)),
}


def main():
    policy.CPU, limits._memory = policy.ACCELERATOR, lambda: USABLE_BYTES
    jax.devices()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    on_gpu = jax.sharding.SingleDeviceSharding(topology.devices[0])
    for name, (job, shape) in JOBS.items():
        points = jax.ShapeDtypeStruct(shape, np.float32, sharding=on_gpu)
        memory = jax.jit(job).lower(points).compile().memory_analysis()
        result, rest = memory.output_size_in_bytes / 1e9, memory.temp_size_in_bytes / 1e9
        print(f"{name}, {shape}: {result:.1f} GB of result, {rest:.1f} GB of temporaries")


if __name__ == "__main__":
    main()
