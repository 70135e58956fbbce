"""Merge a LoRA adapter into its base, for servers that load no adapters. `python -m vqar_trainers.merge`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel

from vqar_reward.captioning.tuning import tuning_of
from vqar_reward.errors import InputError, as_program
from vqar_reward.files import new_folder
from vqar_trainers.core.trainer_config import option
from vqar_trainers.runs.arguments import ModelArguments, parse
from vqar_trainers.runs.inputs import load_policy


@dataclass
class Arguments:
    model_name_or_path: str
    output_dir: str
    dtype: str = option("auto", "Of the merged weights. By default that of the base model's.")


@as_program()
def main(argv: Sequence[str] | None = None) -> None:
    (args,) = parse([Arguments], argv)
    output = Path(args.output_dir)
    if output.is_file() or (output.is_dir() and any(output.iterdir())):
        raise InputError(f"{output} is not empty. Name a new folder.")
    model, processor = load_policy(args.model_name_or_path, ModelArguments(dtype=args.dtype), bf16=False)
    if not isinstance(model, PeftModel):
        raise InputError(f"{args.model_name_or_path} holds no adapter. It can be deployed as it is.")
    with new_folder(output) as draft:
        model.merge_and_unload().save_pretrained(draft)
        processor.save_pretrained(draft)  # It keeps the prompt that the adapter was tuned with.
        if tuning := tuning_of(args.model_name_or_path):
            tuning.save(draft)
    print(f"Saved the merged captioner to {output}")


if __name__ == "__main__":
    main()
