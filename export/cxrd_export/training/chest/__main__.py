"""Train the starter's image tower, and fit its thresholds. Repeat the command to resume."""

import argparse
import logging
from pathlib import Path

import torch

from cxrd_export.loaders.chest_network import save_weights
from cxrd_export.training.chest.dataset import is_held_out, load_films, read_rows
from cxrd_export.training.chest.fitting import write_fit
from cxrd_export.training.chest.prompt_space import PromptSpace
from cxrd_export.training.chest.trainer import Trainer
from cxrd_export.training.loop import select_training_device
from cxrd_models.bundle.reader import SCORER, Bundle


def main() -> None:
    parser = argparse.ArgumentParser("python -m cxrd_export.training.chest", description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE")
    parser.add_argument("--validation", nargs="+", default=[], type=Path, help="tables that are only fitted on")
    parser.add_argument("--bundle", required=True, type=Path, help="a starter bundle, for its prompt embeddings")
    parser.add_argument("--steps", required=True, type=int, help="the number of batches")
    parser.add_argument("--out", required=True, type=Path, help="receives a checkpoint, model.safetensors and fit")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_flush_denormal(True)  # a CPU is many times slower on the tiny gradients of confident predictions

    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = read_rows(arguments.tables)
    training_rows = [row for row in rows if not is_held_out(row)]
    unseen_rows = [*filter(is_held_out, rows), *read_rows(arguments.validation)]
    trainer = Trainer(load_films(training_rows), PromptSpace.load(arguments.bundle / SCORER), select_training_device())
    model = trainer.train_network(arguments.steps, arguments.out)
    tower_path = arguments.out / "model.safetensors"
    save_weights(model.build_image_tower(), tower_path)
    write_fit(training_rows, unseen_rows, tower_path, Bundle(arguments.bundle))


if __name__ == "__main__":
    main()
