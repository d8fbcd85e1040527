"""A small model, and the real engines that shard it across two CPU processes."""

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

PROCESS_COUNT = 2
VOCABULARY_SIZE = 61  # odd, so that the shards are unequal
WIDTH = 47
BATCH_SIZE = 4
STEPS_PER_EPOCH = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("gain", torch.full((WIDTH,), 0.5))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, hidden):
        return hidden + self.gain.to(hidden.dtype) * self.norm(self.linear(hidden)).tanh()


class TiedModel(nn.Module):
    """A model with tied weights, buffers and a frozen block, which returns its loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.blocks = nn.Sequential(Block(), Block().requires_grad_(False), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens)))
        return {"loss": nn.functional.cross_entropy(logits, (tokens + 1) % VOCABULARY_SIZE)}


def create_batch(step):
    """Return the tokens of one step, for all processes."""
    return (torch.arange(BATCH_SIZE) * 7 + step % STEPS_PER_EPOCH * 3) % VOCABULARY_SIZE


def create_local_batch(step):
    return create_batch(step).chunk(PROCESS_COUNT)[distributed.get_rank()]


def create_examples():
    """Return one epoch, whose consecutive batches are those of `create_batch`."""
    batches = [create_batch(step) for step in range(STEPS_PER_EPOCH)]
    return [{"tokens": token} for token in torch.cat(batches)]


def apply_fsdp1(model, **options):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def apply_fsdp2(model):
    mesh = init_device_mesh("cpu", (PROCESS_COUNT,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def create_deepspeed_config(stage, **overrides):
    """Return a configuration under which ZeRO-3 partitions every tensor, in several sub-groups."""
    zero_options = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:
        zero_options["stage3_param_persistence_threshold"] = 0
        zero_options["stage3_prefetch_bucket_size"] = 1000
        zero_options["sub_group_size"] = 2000
    return {
        "train_micro_batch_size_per_gpu": BATCH_SIZE // PROCESS_COUNT,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero_options,
    } | overrides
