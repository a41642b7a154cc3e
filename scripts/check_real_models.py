"""Replace the head of real timm, torchvision and transformers models; train, save and reload each.

    python scripts/check_real_models.py [timm] [torchvision] [transformers] [pretrained]

Downloads timm/resnet18.a1_in1k and distilbert/distilbert-base-uncased. `pretrained` takes these and
the others of real_pretrained.py through fit, predict and export.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch
from real_pretrained import check_pretrained
from safetensors.torch import load_model, save_model

import torchsvm
from torchsvm.nn import find_head

TIMM_LAYOUTS = [
    *("vit_tiny_patch16_224", "convnext_atto", "mobilenetv3_small_050", "efficientnet_b0"),
    *("swin_tiny_patch4_window7_224", "regnetx_002", "dpn68", "resnetv2_50", "vgg11"),
    *("deit_tiny_distilled_patch16_224", "levit_128s"),
]
TORCHVISION_LAYOUTS = [
    *("resnet18", "vgg11", "densenet121", "mobilenet_v3_small", "efficientnet_b0"),
    *("convnext_tiny", "vit_b_32", "swin_t", "squeezenet1_1"),
]
TRANSFORMERS_LAYOUTS = ["bert", "roberta", "gpt2", "bart", "llama"]
LANGUAGE_MODELS = ["gpt2", "llama", "bart", "marian", "pegasus", "trocr"]
BERT = "distilbert/distilbert-base-uncased"


def check_layout(name, model, run):
    """A linear head must leave the scores as they were, or replace_head must ask for a name."""
    try:
        layer = find_head(model)
    except ValueError as question:
        print(f"{name}: {question}")
        return
    with torch.no_grad():
        before = run(model.eval())
        torch.testing.assert_close(run(torchsvm.replace_head(model)), before)
    print(f"{name}: replaced {layer}")


def check_reload(name, model, fresh, file, run, labels):
    load_model(fresh, file)
    with torch.no_grad():
        scores = run(model.eval())
        torch.testing.assert_close(run(fresh.eval()), scores, rtol=0, atol=0)
    accuracy = (scores.argmax(1) == labels).float().mean()
    assert accuracy >= 0.9, f"{name} reached only {accuracy:.0%}"
    print(f"{name}: {accuracy:.0%} on held-out rows, and the same scores after reloading")


def stripes(count):
    """Noisy images of horizontal or vertical stripes."""
    labels = torch.arange(count) % 2
    lines = (torch.arange(64) // 4 % 2).float().expand(64, 64)
    return torch.randn(count, 3, 64, 64) / 2 + torch.stack([lines, lines.T])[labels, None], labels


def check_image_training(name, create, folder):
    for kind, features in [("linear", None), ("Fourier", torchsvm.RandomFourierFeatures)]:
        model, fresh = (
            torchsvm.replace_head(create(), num_classes=2, features=features and features(512, 512))
            for _ in range(2)
        )
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        for _ in range(60):
            images, labels = stripes(16)
            optimiser.zero_grad()
            torchsvm.HingeLoss()(model(images), labels).backward()
            optimiser.step()
        file, (images, labels) = str(folder / "images.safetensors"), stripes(64)
        save_model(model, file)
        check_reload(f"{name}, {kind} head", model, fresh, file, lambda m, x=images: m(x), labels)


def check_timm(folder):
    import timm

    image = torch.randn(1, 3, 224, 224)
    for name in TIMM_LAYOUTS:
        check_layout(name, timm.create_model(name), lambda model: model(image))
    name = "resnet18.a1_in1k"
    check_image_training(name, lambda: timm.create_model(name, pretrained=True), folder)


def check_torchvision(folder):
    from torchvision import models

    image = torch.randn(1, 3, 224, 224)
    for name in TORCHVISION_LAYOUTS:
        check_layout(name, models.get_model(name), lambda model: model(image))
    check_layout("googlenet", models.googlenet(init_weights=False), lambda model: model(image))
    check_image_training("resnet18 from scratch", models.resnet18, folder)


def reviews(tokenizer, subjects):
    moods = [("awful", "boring", "terrible", "poor"), ("great", "lovely", "wonderful", "good")]
    return [
        {**tokenizer(f"the {subject} was {word}"), "labels": label}
        for label, words in enumerate(moods)
        for subject, word in itertools.product(subjects, words)
    ]


def small_config(name, **options):
    from transformers import AutoConfig

    return AutoConfig.for_model(
        name, hidden_size=192, num_attention_heads=4, num_hidden_layers=1, **options
    )


def check_language_model(name, arguments):
    """The Trainer must pair scores with labels as the model's own cross-entropy does."""
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_config(small_config(name, decoder_layers=1))
    trainer = hf.Trainer(model.eval(), arguments, compute_loss_func=torchsvm.TrainerLoss())
    tokens = torch.randint(5, 50, (2, 6), device=model.device)
    own = model(tokens, labels=tokens)
    unshifted = torch.nn.functional.cross_entropy(own.logits.mT, tokens)
    shifts = not torch.isclose(own.loss, unshifted)
    found = trainer.compute_loss(model, {"input_ids": tokens, "labels": tokens})
    torch.testing.assert_close(found, torchsvm.TrainerLoss(shift_labels=shifts)(own, tokens))
    print(f"{type(model).__name__}: labels are {'shifted' if shifts else 'not shifted'}")


def check_one_vs_one(name, model, tokens):
    """It must train, or replace_head must refuse it."""
    try:
        torchsvm.replace_head(model, strategy="ovo")
    except ValueError as refusal:
        print(f"{name}: {refusal}")
        return
    torchsvm.TrainerLoss(strategy="ovo")(model(tokens), torch.tensor([1])).backward()
    print(f"{name}: one-vs-one trains")


def check_transformers(folder):
    import transformers as hf

    auto = hf.AutoModelForSequenceClassification
    tokens = torch.tensor([[0, 5, 6, 2]])
    for name in TRANSFORMERS_LAYOUTS:
        config = small_config(name, num_labels=3)
        check_one_vs_one(name, auto.from_config(config), tokens)
        check_layout(name, auto.from_config(config), lambda model: model(tokens).logits)

    tokenizer = hf.AutoTokenizer.from_pretrained(BERT)
    collate = hf.DataCollatorWithPadding(tokenizer)
    held_out = collate(reviews(tokenizer, ["song", "hotel", "game"]))
    labels = held_out.pop("labels")
    arguments = hf.TrainingArguments(
        folder, max_steps=15, gradient_accumulation_steps=2, report_to="none", save_strategy="no"
    )
    for name in LANGUAGE_MODELS:
        check_language_model(name, arguments)
    for kind, features in [("linear", None), ("Fourier", torchsvm.RandomFourierFeatures)]:
        model, fresh = (
            torchsvm.replace_head(
                auto.from_pretrained(BERT), features=features and features(768, 1024)
            )
            for _ in range(2)
        )
        trainer = hf.Trainer(
            model,
            arguments,
            data_collator=collate,
            train_dataset=reviews(tokenizer, ["film", "book", "meal", "show"]),
            compute_loss_func=torchsvm.TrainerLoss(),
        )
        trainer.train()
        trainer.save_model()
        model.cpu()
        if features is None:  # a linear head is saved exactly as the layer it replaced
            stock = auto.from_pretrained(folder)
            torch.testing.assert_close(stock.classifier.weight, model.classifier.weight)
        name, file = f"{BERT}, {kind} head", folder / "model.safetensors"
        check_reload(name, model, fresh, file, lambda m: m(**held_out).logits, labels)


def main():
    checks = {
        "timm": check_timm,
        "torchvision": check_torchvision,
        "transformers": check_transformers,
        "pretrained": check_pretrained,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs="*", help=f"any of {', '.join(checks)}; default: all")
    libraries = parser.parse_args().libraries or checks
    if unknown := set(libraries) - set(checks):
        parser.error(f"no check for {', '.join(unknown)}")
    for library in libraries:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            checks[library](Path(folder))


if __name__ == "__main__":
    main()
