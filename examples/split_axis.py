"""A volume that is split in depth between processes. Run: torchrun --nproc-per-node 3 examples/split_axis.py."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import convgen


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv3d(1, 8, 3, 2, 1), nn.ReLU(), nn.ConvTranspose3d(8, 1, 4, 2, 1))
    model, volume = model.to(device, torch.float64), torch.randn(1, 1, 20, 8, 8, device=device, dtype=torch.float64)

    replicated = distribute_module(convgen.convert(copy.deepcopy(model)), mesh)
    result = replicated(distribute_tensor(volume, mesh, [Shard(2)]))

    torch.testing.assert_close(result.full_tensor(), model(volume))
    print(f"Rank {dist.get_rank()} has {result.to_local().shape[2]} of the {result.shape[2]} slices.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
