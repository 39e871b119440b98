"""Train the GCN of nets.py in a loop of one's own, with `mean_loss`. Prints the seconds of each epoch as JSON."""

import json
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from nets import Stack

import outcrop

store, memory, epochs = sys.argv[1:]
model, seconds = Stack("gcn", 128, 40), []
optimizer = torch.optim.Adam(model.parameters(), 0.01)
with outcrop.Session(outcrop.open_store(store)["tiles"], memory=memory, device="cpu") as session:
    net = session.bind(model)
    for _ in range(int(epochs)):
        start = time.perf_counter()
        optimizer.zero_grad()
        net.mean_loss(partial(F.cross_entropy, reduction="none"), "train").backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
print(json.dumps({"epoch_seconds": seconds}))
