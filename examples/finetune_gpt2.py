"""Fine-tune distilgpt2 for a few steps under the callback, and publish a release that transformers loads.

pip install transformers
python examples/finetune_gpt2.py [--model NAME] [--run DIRECTORY] [--steps N]
"""

import argparse
import tempfile
from pydoc_data.topics import topics  # the Python language reference: real text that needs no download

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckptmgr import LibreCheckpoint, load_weights, publish

LENGTH = 64


class LanguageModel(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens):
        self.log("val_loss", self.model(tokens, labels=tokens).loss, batch_size=len(tokens))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--run", default="runs/gpt2")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    lightning.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = " ".join(" ".join(topics.values()).split())[:200_000]
    rows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
    held_out, training = rows[:8], rows[8:]

    module = LanguageModel(options.model)
    checkpoint = LibreCheckpoint(options.run, publish=False)  # published below, with shards and the tokenizer
    trainer = lightning.Trainer(max_steps=options.steps, val_check_interval=5, callbacks=[checkpoint], logger=False)
    trainer.fit(module, DataLoader(training, batch_size=4, shuffle=True), DataLoader(held_out, batch_size=4))

    if trainer.is_global_zero:
        with tempfile.TemporaryDirectory() as tokenizer_files:
            tokenizer.save_pretrained(tokenizer_files)
            release = publish(options.run, max_shard_size="100MB", files=tokenizer_files)

        best = load_weights(module.model, options.run).cpu().eval()
        released = AutoModelForCausalLM.from_pretrained(release)
        prompt = AutoTokenizer.from_pretrained(release)("A function definition", return_tensors="pt").input_ids
        with torch.no_grad():
            difference = (released(prompt).logits - best(prompt).logits).abs().max()
        print(f"Largest difference between the logits of the release and of the best checkpoint: {difference:g}")


if __name__ == "__main__":
    main()
