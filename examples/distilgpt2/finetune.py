"""Fine-tunes Hugging Face's distilgpt2 on text files, to the same weights on any layout.

    pip install transformers peft
    podrun run -n 2 python finetune.py --steps 100 --output tuned my_texts/*.txt
    podrun run -n 2 python finetune.py --lora-rank 8 --checkpoint-dir saved

Without files, it learns the licences that Debian keeps in /usr/share/common-licenses. The model
is by Hugging Face, under the Apache 2.0 licence.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BatchEncoding,
    get_linear_schedule_with_warmup,
)

import podrun.torch

PADDING = -100


def paragraphs(files: list[Path]) -> list[str]:
    texts = (file.read_text(encoding="utf-8-sig", errors="replace") for file in files)
    found = (" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text))
    # Each once, so that none is both trained on and held out.
    return [paragraph for paragraph in dict.fromkeys(found) if " " in paragraph]


def loss(model: nn.Module, tokens: BatchEncoding) -> tuple[Tensor, Tensor]:
    """Counts tokens, so that a micro-batch of long paragraphs weighs more than one of short."""
    scores = model(**tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
    targets = tokens.input_ids.masked_fill(tokens.attention_mask == 0, PADDING)[:, 1:].flatten()
    total = nn.functional.cross_entropy(scores, targets, ignore_index=PADDING, reduction="sum")
    return total, (targets != PADDING).sum()


def endless(loader: podrun.torch.Loader) -> Iterator[podrun.torch.Batch]:
    while True:
        yield from loader


def with_lora(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return get_peft_model(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model with podrun.torch.")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    parser.add_argument("--lora-rank", type=int, help="train only LoRA adapters of this rank")
    parser.add_argument("--checkpoint-dir", type=Path, help="resume from there, and save there")
    parser.add_argument("--save-every", type=int, default=5, help="steps between checkpoints")
    options = parser.parse_args()
    texts = paragraphs(options.files or sorted(Path("/usr/share/common-licenses").glob("*")))
    if len(texts) < 2:
        sys.exit("there is too little text; name files with paragraphs between blank lines")

    job = podrun.torch.init()
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    encode = partial(
        tokenizer, padding=True, truncation=True, max_length=options.max_tokens, return_tensors="pt"
    )
    load = partial(podrun.torch.Loader, global_batch_size=12, micro_batch_size=2, collate_fn=encode)
    training = load([text for place, text in enumerate(texts) if place % 20], shuffle=True)
    held_out = load(texts[::20])

    model: Any = AutoModelForCausalLM.from_pretrained(options.model)
    if options.lora_rank:
        model = with_lora(model, options.lora_rank)
    replicas = podrun.torch.Replicas(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-3 if options.lora_rank else 1e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)

    before = replicas.evaluate(loss, held_out)
    model.train()
    # The frozen weights come from the hub again, so a checkpoint has only those that are trained.
    state = {"trained": trained, "optimizer": optimizer, "scheduler": scheduler, "loader": training}
    saving = options.checkpoint_dir and podrun.Checkpoints(
        options.checkpoint_dir, state, every=options.save_every
    )
    with saving or nullcontext() as checkpoints:
        steps = range(checkpoints.step if checkpoints else 0, options.steps)
        for step, batch in zip(steps, endless(training), strict=False):
            optimizer.zero_grad()
            mean = replicas.backward(loss, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if job.instance == 0:
                print(f"step={step + 1} loss={mean:.4f}")
            if checkpoints:
                checkpoints.after_step()
    model.eval()
    after = replicas.evaluate(loss, held_out)

    if job.instance == 0:
        print(f"held-out loss: before={before:.4f} after={after:.4f}")
        print(f"weights={podrun.torch.weights_hash(model)}")
        if options.output:
            model.save_pretrained(options.output)
            tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
