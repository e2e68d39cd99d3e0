"""A small language model, sharded with FSDP2. Stop it however you like, and run it again with any number of ranks.

torchrun --nproc-per-node 2 examples/fsdp2.py runs/fsdp2
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from ckptmgr import EMA, CheckpointManager

TOKENS, LENGTH, WIDTH = 32, 16, 64


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2))

    def forward(self, tokens):
        """The loss of predicting each next token."""
        x = self.embedding(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).transpose(1, 2), tokens[:, 1:])


def counting(size):
    """Sequences that count up from a random token, by a random stride."""
    return (torch.randint(TOKENS, (size, 1)) + torch.randint(1, 4, (size, 1)) * torch.arange(LENGTH)) % TOKENS


device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
model, sequences, held_out = LanguageModel(), counting(384), counting(64).to(device)
for part in (*model.blocks, model):
    fully_shard(part, mesh=mesh)
torch.manual_seed(1 + dist.get_rank())  # each rank draws its own dropout
optimizer = torch.optim.AdamW(model.parameters(), 0.003)
ema = EMA(model, decay=0.99, tau=20)  # made after sharding, so that it is sharded too
loader = DataLoader(sequences, 16, sampler=DistributedSampler(sequences))
run = sys.argv[1] if len(sys.argv) > 1 else "runs/fsdp2"

with CheckpointManager(run, model=model, optimizer=optimizer, ema=ema, monitor="val/loss") as ckpt:
    for epoch in ckpt.epochs(4):
        model.train()
        loader.sampler.set_epoch(epoch)
        for _, tokens in ckpt.batches(loader):
            optimizer.zero_grad()
            model(tokens.to(device)).backward()
            optimizer.step()
            ema.update()
        model.eval()
        with ema.applied(), torch.no_grad():
            ckpt.report({"val/loss": model(held_out)})
    ckpt.publish()
dist.destroy_process_group()
