"""Scripts for Lightning and Accelerate, which know nothing of podrun."""

import json

import pytest

OPENING = """
import json, torch
torch.manual_seed(0)
layer, seen = torch.nn.Linear(1, 1), []
loader = torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1), batch_size=2)
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator()
optimizer = torch.optim.SGD(layer.parameters(), 0.01)
model, optimizer, loader = accelerator.prepare(layer, optimizer, loader)
for rows in loader:
    seen += rows.flatten().tolist()
    optimizer.zero_grad()
    accelerator.backward(model(rows).square().mean())
    optimizer.step()
accelerator.end_training()
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def training_step(self, rows):
        seen.extend(rows.flatten().tolist())
        return self.layer(rows).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
module = Module()
module.layer = layer
lightning.Trainer(devices=2, strategy="ddp", max_epochs=1, barebones=True).fit(module, loader)
"""
CLOSING = "print(json.dumps([seen, layer.weight.item()]))"


@pytest.mark.parametrize("training", [ACCELERATE, LIGHTNING], ids=["accelerate", "lightning"])
def test_two_instances_share_the_samples_and_end_alike(training, own_home, shell, script):
    done = shell(f"podrun run --no-tags -n 2 python {script(OPENING + training + CLOSING)}")
    (first, weight), (second, other_weight) = map(json.loads, done.stdout.splitlines())
    assert sorted(first + second) == list(range(8))
    assert weight == other_weight
