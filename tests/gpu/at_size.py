"""Unchanged scripts for Transformers' Trainer, with models and sequences of real sizes."""

import hashlib
import json
import sys

import torch
import transformers


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))


def lora():
    import peft

    return peft.get_peft_model(llama().bfloat16(), peft.LoraConfig(task_type="CAUSAL_LM"))


def trained(new_model, seed=0, **options):
    transformers.set_seed(0)
    # Every second micro-batch is padded, which takes another of attention's kernels.
    rows = torch.randint(32000, (60, 1024))
    masks = torch.arange(1024) < torch.tensor([1024, 1024, 1024, 700] * 15)[:, None]
    data = [
        {"input_ids": row, "attention_mask": mask, "labels": row.where(mask, -100)}
        for row, mask in zip(rows, masks, strict=True)
    ]
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(seed=seed, disable_tqdm=True, **usual, **options)
    trainer = transformers.Trainer(new_model(), arguments, train_dataset=data)
    found = hashlib.sha256(repr(trainer.train().training_loss).encode())
    for parameter in trainer.model.parameters():
        whole = parameter.detach().clone()
        assert whole.is_cuda
        assert whole.isfinite().all()
        found.update(whole.view(torch.uint8).cpu().numpy())
    return found.hexdigest()[:16]


SCENARIOS = {
    "unbroken": lambda: trained(gpt2, bf16=True),
    "other_seed": lambda: trained(gpt2, bf16=True, seed=1),
    "float16": lambda: trained(gpt2, fp16=True),
    "llama": lambda: trained(llama, bf16=True, gradient_checkpointing=True),
    "lora": lambda: trained(lora, bf16=True),
}
for name in sys.argv[1:]:
    print(f"\nresult {json.dumps([name, SCENARIOS[name]()])}", flush=True)
    torch.cuda.empty_cache()
