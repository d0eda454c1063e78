"""Runs the benchmarks that are named, or all. Each line is a ratio within this one run."""

import argparse
import compileall
import importlib
import platform
from pathlib import Path

from benchmarks.inputs import Inputs
from benchmarks.measuring import finish
from fecam_cli import machine

BENCHMARKS = {
    "peers": "classifier.against_peers",
    "limit": "classifier.against_the_arithmetic",
    "few-shot": "classifier.few_shot_cost",
    "add": "classifier.adding_a_class",
    "tune": "classifier.tuning",
    "replay": "pooled.replay",
    "extract": "networks.extraction",
    "extract-photos": "networks.on_the_default_network",
    "int8": "networks.eight_bits",
    "phone": "decoding.phone_photos",
    "overlap": "decoding.with_a_free_network",
    "readers": "readers.three_forms",
    "train": "networks.training",
    "stop": "networks.stopping",
    "scale": "scale.imagenet_size",
    "rows": "scale.many_test_rows",
    "classes": "scale.adding_to_many_classes",
    "compare": "scale.comparing_on_few_samples",
    "kills": "kills.a_hundred",
    "pooled": "pooled.six_rows",
    "rank": "pooled.fewer_directions",
    "layers": "layers.cost",
    "features": "adapting.four_kinds_of_features",
    "harm": "adapting.where_it_could_harm",
    "unknown": "trust.on_cifar",
    "trust": "trust.on_photos",
    "improve-signs": "improving.on_signs",
    "improve-clothing": "improving.on_clothing",
    "improve-few": "improving.with_five_photos",
    "sort": "sorting.five_choices",
    "teach": "teaching.a_scripted_user",
    "teach-scale": "teaching.a_large_heap",
    "pycil-losses": "pycil_losses.against_ours",
    "pycil": "rivals.beside_pycil",
    "rivals": "rivals.all_twenty",
    "drift": "rivals.with_a_small_first_task",
    "answering": "answering.one_photo_and_many",
    "one-photo": "many_classes.one_photo",
    "small-changes": "many_classes.small_changes",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"unknown: {', '.join(unknown)}")

    machine.keep_freed_memory()  # as the command does
    compileall.compile_dir(Path(machine.__file__).parent, quiet=1)  # as an install does
    inputs = Inputs(arguments.work.resolve())
    print(f"{platform.machine()}, {machine.cpus()} CPUs")
    for name in arguments.names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        module, function = BENCHMARKS[name].split(".")
        getattr(importlib.import_module(f"benchmarks.{module}"), function)(inputs)
    finish()


if __name__ == "__main__":
    main()
