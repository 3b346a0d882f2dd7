"""Scripts for Transformers' Trainer. See `stock.py`."""

import copy
import math
import os

import deaths
import torch
import transformers
from stock import (
    GLOBAL_BATCH,
    IS_NAMED,
    NAMED,
    Stream,
    count_samples,
    digest,
    flat,
    interrupt,
    main,
)

if IS_NAMED:
    from podrun.transformers import Seq2SeqTrainer, Trainer
else:
    from transformers import Seq2SeqTrainer, Trainer

WORDS = ["[PAD]", "[UNK]", "[MASK]", "[EOS]", *(f"w{number}" for number in range(60))]
TIMES = ("runtime", "per_second", "preparation_time")


def tokenizer():
    import tokenizers

    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]")
    plain = tokenizers.Tokenizer(model)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "unk_token", "mask_token", "eos_token"), WORDS, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **special)


def texts(count=46):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [
        {"input_ids": torch.randint(4, 64, (n,), generator=generator).tolist()} for n in lengths
    ]


def gpt(dropout=0.1):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    tokens = {"bos_token_id": 3, "eos_token_id": 3, "pad_token_id": 0}
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=16, n_embd=64, n_layer=1, n_head=2, **rates, **tokens
    )
    return transformers.GPT2LMHeadModel(config)


def bert(kind):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    return kind(transformers.BertConfig(vocab_size=64, max_position_embeddings=16, **sizes))


def arguments(name, kind=transformers.TrainingArguments, **own):
    usual = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 3,
        "use_cpu": not torch.cuda.is_available(),
    }
    usual |= {"num_train_epochs": 2, "learning_rate": 0.01, "warmup_steps": 2, "logging_steps": 2}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "max_grad_norm": 0.5}
    return kind(f"output/{name}", **usual | own)


def language(name, model=None, kind=Trainer, data=None, more=NAMED, callbacks=None, **own):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    model, args = model or gpt(), arguments(name, **own)
    return kind(model, args, collator, data or texts(), texts(17), callbacks=callbacks, **more)


def history(trainer):
    lines = trainer.state.log_history
    return [
        {key: one for key, one in sorted(line.items()) if not key.endswith(TIMES)} for line in lines
    ]


def outcome(trainer, *more):
    trainer.train()
    return digest(trainer.model, history(trainer), *(one() for one in more))


def causal():
    own = {"eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    return outcome(language("causal", gradient_accumulation_steps=2, **own))


def masked():
    collator = transformers.DataCollatorForLanguageModeling(
        tokenizer(), mlm_probability=0.5, seed=0
    )
    own = {"dataloader_num_workers": 1, "train_sampling_strategy": "group_by_length"}
    args = arguments(
        "masked", eval_strategy="epoch", num_train_epochs=1, dataloader_drop_last=True, **own
    )
    model = bert(transformers.BertForMaskedLM)
    found = outcome(trainer := Trainer(model, args, collator, texts(), texts(17), **NAMED))
    # The trainer keeps such a loader, and with it its sampler's generator.
    args.dataloader_persistent_workers = True
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    return found


def classifier():
    def labelled(count):
        return [one | {"labels": one["input_ids"][0] % 2} for one in texts(count)]

    def accuracy(found):
        return {
            "accuracy": (found.predictions.argmax(1) == found.label_ids).mean(),
            "count": len(found.label_ids),
        }

    own = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    own |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    trainer = Trainer(
        bert(transformers.BertForSequenceClassification),
        arguments(
            "classifier",
            num_train_epochs=30,
            metric_for_best_model="loss",
            learning_rate=0.1,
            **own,
        ),
        train_dataset=labelled(46),
        eval_dataset=labelled(17),
        processing_class=tokenizer(),
        compute_metrics=accuracy,
        callbacks=[transformers.EarlyStoppingCallback(2)],
        **NAMED,
    )
    found = outcome(trainer, lambda: trainer.predict(labelled(17)).predictions.tolist())
    assert trainer.state.epoch < 30
    assert {line["eval_count"] for line in history(trainer) if "eval_count" in line} == {17}
    return found


def generation():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    )
    pairs = [one | {"labels": one["input_ids"][::-1]} for one in texts()]
    own = {"predict_with_generate": True, "generation_max_length": 5, "max_steps": 2}
    args = arguments("generation", transformers.Seq2SeqTrainingArguments, **own)
    trainer = Seq2SeqTrainer(
        model, args, transformers.DataCollatorForSeq2Seq(tokenizer(), model), pairs, **NAMED
    )
    found = outcome(trainer)
    sampled = trainer.predict(pairs[:7], do_sample=True, num_return_sequences=2).predictions
    assert len(sampled) == 14
    return digest(found, sampled.tolist())


def lora():
    import peft

    model = peft.get_peft_model(
        gpt(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    )
    return outcome(language("lora", model, bf16=True, gradient_checkpointing=True, max_steps=3))


def prompt_encoder():
    """PEFT saves only that one's output."""
    import peft

    def train(checkpoint):
        config = peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8
        )
        own = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
        trainer = language("prompt", peft.get_peft_model(gpt(), config), **own)
        trainer.train(checkpoint)
        return digest(trainer.model)

    unbroken = train(None)
    assert unbroken == train("output/prompt/checkpoint-2")
    return unbroken


def compiled():
    data = [{"input_ids": (one["input_ids"] * 3)[:8]} for one in texts(40)]
    return outcome(language("compiled", data=data, torch_compile=True, max_steps=2))


def stream():
    class Annealing(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, optimizer, **_):
            optimizer.param_groups[0]["eps"] = 1e-3 * (1 + state.epoch)

    def train(checkpoint):
        own = {"save_strategy": "steps", "save_steps": 4, "max_steps": 7}
        trainer = language("stream", data=Stream(texts()), callbacks=[Annealing()], **own)
        trainer.train(checkpoint)
        return digest(trainer.model, history(trainer)[:-1], trainer.state.epoch)

    unbroken = train(None)
    assert unbroken == train("output/stream/checkpoint-4")
    return unbroken


def sft():
    import datasets
    import trl

    kind = type("Exact", (Trainer, trl.SFTTrainer), {}) if IS_NAMED else trl.SFTTrainer
    data = datasets.Dataset.from_list(
        [{"text": " ".join(WORDS[at] for at in one["input_ids"])} for one in texts()]
    )
    args = arguments("sft", trl.SFTConfig, eval_strategy="epoch", bf16=False, max_length=16)
    trainer = kind(
        gpt(), args, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **NAMED
    )
    found = outcome(trainer)
    counts = [line["num_tokens"] for line in history(trainer) if "num_tokens" in line]
    assert counts[-1] == 2 * sum(len(one["input_ids"]) + 1 for one in texts())
    return found


def experts():
    """Its weights are saved under other names, and its RoPE follows the longest sequence."""

    def train(checkpoint):
        torch.manual_seed(0)
        sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16)
        sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts"), 2)
        sizes |= {"num_hidden_layers": 1, "num_experts_per_tok": 1, "max_position_embeddings": 4}
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        config = transformers.Qwen3MoeConfig(vocab_size=64, rope_parameters=rope, **sizes)
        own = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
        trainer = language("experts", transformers.Qwen3MoeForCausalLM(config), **own)
        trainer.train(checkpoint)
        return digest(trainer.model)

    unbroken = train(None)
    assert unbroken == train("output/experts/checkpoint-2")
    return unbroken


def with_variables():
    """A plain function computes its loss, from variables that it and a callback change."""

    def train(checkpoint):
        losses, smoothing, noise = [], 0.0, torch.Generator().manual_seed(0)

        def loss_of(outputs, labels, num_items_in_batch):
            logits = outputs.logits + torch.randn(64, generator=noise)
            loss = torch.nn.functional.cross_entropy(
                logits.mT, labels, reduction="sum", label_smoothing=smoothing
            )
            losses.append(loss.item())
            trainer.log({"own": loss.item()})
            return loss / num_items_in_batch

        class Smoothing(transformers.TrainerCallback):
            def __init__(self):
                self.num_samples = 0

            def on_train_begin(self, *_, model, **__):
                def count(module, inputs, outputs):
                    self.num_samples += len(outputs)

                model.lm_head.register_forward_hook(count)

            def on_step_end(self, *_, **__):
                nonlocal smoothing
                smoothing = sum(losses) % 0.5

        own = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
        more = NAMED | {"compute_loss_func": loss_of}
        trainer = language("variables", more=more, callbacks=[callback := Smoothing()], **own)
        trainer.train(checkpoint)
        assert len(losses) == 12
        assert [line["own"] for line in history(trainer) if "own" in line] == losses
        assert callback.num_samples == 46, callback.num_samples
        return digest(trainer.model, losses)

    unbroken = train(None)
    assert unbroken == train("output/variables/checkpoint-2")
    return unbroken


def own_mean():
    """Its loss is a mean, which DDP would average over the processes."""

    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    own = language("mean", gpt(0), Own, max_steps=1).train().training_loss
    assert abs(own - math.log(64)) < 0.2, own
    return own


def refused_lost_weights():
    import safetensors.torch

    own = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    language("lost", **own).train()
    weights = safetensors.torch.load_file(path := "output/lost/checkpoint-1/model.safetensors")
    kept = {name: one.clone() for name, one in weights.items() if "wpe" not in name}
    safetensors.torch.save_file(kept, path)
    language("lost", **own).train(True)


def dpo():
    import datasets
    import trl

    def pair(words):
        text = [" " + WORDS[at] for at in words]
        return {"prompt": text[0], "chosen": "".join(text[1:]), "rejected": "".join(text[:0:-1])}

    kind = type("Exact", (Trainer, trl.DPOTrainer), {}) if IS_NAMED else trl.DPOTrainer
    data = datasets.Dataset.from_list([pair(one["input_ids"]) for one in texts()])
    usual = {"bf16": False, "max_length": 16, "max_steps": 3}
    own = {"train_dataset": data, "processing_class": tokenizer(), **NAMED}
    found = []
    for is_ahead in (False, True):
        args = arguments("dpo", trl.DPOConfig, precompute_ref_log_probs=is_ahead, **usual)
        found.append(outcome(kind(gpt(), gpt(), args, **own)))
    return found


def stopped_by_one():
    class Stopping(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, train_dataloader, eval_dataloader, **_):
            loaders = train_dataloader, eval_dataloader, trainer.get_eval_dataloader
            assert count_samples(*loaders) == [46, 17, 17]
            assert sum(1 for _ in train_dataloader) == len(train_dataloader)
            control.should_training_stop = state.is_world_process_zero

    trainer = language("stopped", callbacks=[Stopping()], eval_strategy="steps", eval_steps=1)
    assert trainer.train().global_step == 1


def schedule_by_processes():
    args = arguments("schedule")
    return len(texts()) // (args.per_device_train_batch_size * args.world_size)


class Interrupting(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        interrupt(state.global_step + 1)

    def on_prediction_step(self, args, state, control, **_):
        if state.epoch >= 3:
            deaths.at("evaluation", 0)


class Averaging(transformers.TrainerCallback):
    """Nothing tells the trainer of its state, which ends up in the weights."""

    def __init__(self):
        self.last, self.in_epoch, self.lengths = None, 0, []

    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model)

    def on_epoch_begin(self, *_, **__):
        self.in_epoch = 0
        self.lengths.append(torch.rand(()).item())

    def on_step_end(self, args, state, control, model, **_):
        now, self.in_epoch = model.lm_head.weight.detach().clone(), self.in_epoch + 1
        self.last = now if self.last is None else (self.last + now) / 2
        self.average.lm_head.weight.data.lerp_(self.last, 0.1)

    def on_epoch_end(self, *_, **__):
        self.lengths.append(self.in_epoch)

    def on_train_end(self, args, state, control, model, **_):
        model.lm_head.weight.data.add_(self.average.lm_head.weight.data, alpha=sum(self.lengths))


def resumable(name="resumable", checkpoint=None, seed=42, epochs=3, **more):
    own = more | {
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": 1,
        "num_train_epochs": epochs,
    }
    own |= {"callbacks": [Interrupting(), Averaging()], "eval_strategy": "epoch"}
    trainer = language(name, logging_steps=3, seed=seed, eval_on_start=True, **own)
    trainer.train(resume_from_checkpoint=checkpoint)
    *lines, last = history(trainer)
    return digest(trainer.model, lines, last["train_loss"])


def counted_predictions():
    """Each batch of an evaluation sees the count of those before it."""

    class Counting(Trainer):
        count = 0

        def prediction_step(self, *given, **options):
            self.numbers.append(self.count)
            self.count += 1
            return super().prediction_step(*given, **options)

    (trainer := language("counted", kind=Counting)).numbers = []
    loss = trainer.evaluate()["eval_loss"]
    assert trainer.numbers == [*range(6)]
    return loss


def with_drop_last():
    """Its sampler lies inside a batch sampler, and must still learn the epoch."""

    def train(checkpoint):
        own = {"dataloader_drop_last": True, "save_strategy": "steps", "save_steps": 4}
        (trainer := language("drop_last", **own)).train(checkpoint)
        return digest(trainer.model)

    assert train(None) == train("output/drop_last/checkpoint-4")


def longer():
    return resumable(
        "longer", epochs=int(os.environ.get("EPOCHS", 6)), metric_for_best_model="loss"
    )


def unbroken():
    return resumable("unbroken")


def other_seed():
    return resumable("other_seed", seed=1)


def resumed():
    """A kill has left a later checkpoint unfinished."""
    os.makedirs("output/resumable/checkpoint-6", exist_ok=True)
    return resumable(checkpoint=True)


def like_one_process():
    """Returns the largest differences from Transformers' own trainer: in weights, and in logs."""
    own = {"optim": "sgd", "learning_rate": 0.5, "train_sampling_strategy": "sequential"}
    own |= {"eval_strategy": "epoch", "logging_steps": 1}
    ours = language("ours", gpt(0), **own)
    accumulated = {"more": {}, "gradient_accumulation_steps": GLOBAL_BATCH // 4}
    theirs = language("theirs", gpt(0), transformers.Trainer, **accumulated, **own)
    for one in (ours, theirs):
        one.train()
    pairs = zip(history(ours), history(theirs), strict=True)
    logs = [
        abs(one[key] / (two[key] or 1) - bool(two[key]))
        for one, two in pairs
        for key in two
        if key != "epoch"
    ]
    moved = (flat(theirs.model) - flat(gpt(0))).abs().max()
    return [float((flat(ours.model) - flat(theirs.model)).abs().max() / moved), max(logs)]


def plain_resume():
    """Transformers alone goes on from podrun's checkpoint."""
    own = {"gradient_accumulation_steps": GLOBAL_BATCH // 4, "num_train_epochs": 3}
    trainer = language("plain", kind=transformers.Trainer, more={}, **own)
    trainer.train("output/resumable/checkpoint-5")
    return trainer.state.global_step - trainer._initial_global_step


def refused_batch():
    language("refused", per_device_train_batch_size=3)


def refused_iterator():
    class Replaying(Trainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options) * next(weights, 1)

    weights = iter(range(1, 100))
    language("refused", kind=Replaying).train()


def counting_collator():
    class Lengthening(transformers.DataCollatorForLanguageModeling):
        calls = 0

        def __call__(self, samples):
            self.calls += 1
            return {key: one[:, : 2 + self.calls] for key, one in super().__call__(samples).items()}

    class Counting(transformers.DataCollatorForLanguageModeling):
        num_read = 0

        def __call__(self, samples):
            self.num_read += len(samples)
            return super().__call__(samples)

    for kind in (Lengthening, Counting):
        trainer = language("counting", max_steps=1)
        trainer.data_collator = kind(tokenizer(), mlm=False)
        trainer.train()


def refused_gather():
    class Gathering(Trainer):
        def compute_loss(self, model, inputs, **options):
            self.accelerator.gather(inputs["input_ids"])

    language("refused", kind=Gathering).train()


main(globals())
