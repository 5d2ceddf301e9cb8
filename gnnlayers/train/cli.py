"""`gnnlayers fit|validate|test --config FILE_OR_NAME`."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from gnnlayers.train._base import GraphData, Task
from gnnlayers.train._configs import config_names, resolve_configs

__all__ = ["main", "run"]

# A network's argument, where it has one of this name, and the data's attribute that fills it.
_SIZES = {
    "in_channels": "num_features",
    "out_channels": "num_classes",
    "num_entities": "num_entities",
    "num_relations": "num_relations",
    "edge_types": "edge_types",
    "target_type": "target_type",
}

_NOISE = (
    r"LightningCLI's args parameter",  # We pass the command line on, with names resolved.
    r".* does not have many workers",  # Batches are made on the device, where workers cannot help.
    r"Total length of `list` across ranks is zero",  # No validation split.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Between Lightning and torch.
)


def main(args: list[str]) -> None:
    """Runs the command line `args`, given without the program's name."""
    run(args)


def run(args: list[str]) -> dict[str, float]:
    """Runs the command line `args` and returns the metrics that it ends by printing."""
    try:
        args, files = resolve_configs(args)
    except FileNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    logger = {
        "class_path": "lightning.pytorch.loggers.CSVLogger",
        "init_args": {"save_dir": "runs", "name": files[0].stem if files else "unnamed"},
    }
    with _quiet_lightning():
        cli = _CommandLine(
            Task,
            GraphData,
            args=args,
            subclass_mode_model=True,
            subclass_mode_data=True,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            trainer_defaults={
                "devices": 1,
                "default_root_dir": "runs",
                "logger": logger,
                "log_every_n_steps": 1,
                "num_sanity_val_steps": 0,
                "enable_model_summary": False,
            },
            parser_kwargs={
                "prog": "gnnlayers",
                "description": f"Train and score a model. Configs: {', '.join(config_names())}.",
            },
        )
    return cli.metrics


class _CommandLine(LightningCLI):
    metrics: dict[str, float]

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        inherited = LightningCLI.subcommands()
        return {name: inherited[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for argument, attribute in _SIZES.items():
            target = f"model.init_args.network.init_args.{argument}"
            parser.link_arguments(f"data.{attribute}", target, apply_on="instantiate")

        parser.add_lightning_class_args(ModelCheckpoint, "checkpoint")
        parser.set_defaults({"checkpoint.mode": "max", "checkpoint.enable_version_counter": False})

    def before_instantiate_classes(self) -> None:
        path = self.config[self.subcommand].ckpt_path
        if path is None and self.subcommand != "fit":
            self._fail(
                f"{self.subcommand} needs trained weights: run `gnnlayers fit`, then pass the "
                "checkpoint that it names as --ckpt_path"
            )
        if path is not None and not Path(path).is_file():
            self._fail(f"--ckpt_path {str(path)!r} is not a file")

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # The parser buries a constructor's complaint in a dump of the whole config.
            if isinstance(error.__cause__, ValueError | OSError):
                self._fail(str(error.__cause__))
            raise

    def after_instantiate_classes(self) -> None:
        checkpoint = self.config_init[self.subcommand].checkpoint
        if self.datamodule.has_validation:
            checkpoint.monitor = checkpoint.monitor or self.model.monitor
        checkpoint.filename = checkpoint.filename or ("best" if checkpoint.monitor else "last")

    def fit(self, model: Task, datamodule: GraphData, ckpt_path: str | None) -> None:
        self.trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)

        checkpoint = self.config_init.fit.checkpoint
        # The callback saves only at intervals or on improvement, so it can miss the final weights.
        last = str(Path(checkpoint.dirpath, "last.ckpt"))
        self.trainer.save_checkpoint(last, weights_only=False)  # With the optimizer, to resume.
        chosen = checkpoint.best_model_path if checkpoint.best_model_score is not None else last
        print(f"Testing {chosen}")
        self.test(model=model, datamodule=datamodule, ckpt_path=chosen)

    def validate(self, **kwargs: Any) -> None:
        if not self.datamodule.has_validation:
            self._fail("this data set has no validation split: use `gnnlayers test`")
        self._evaluate(self.trainer.validate, **kwargs)

    def test(self, **kwargs: Any) -> None:
        self._evaluate(self.trainer.test, **kwargs)

    def _evaluate(self, loop: Callable[..., Any], **kwargs: Any) -> None:
        with warnings.catch_warnings():
            # Scoring saves no checkpoints, so it needs none of the saving callback's state.
            warnings.filterwarnings("ignore", "The dirpath has changed|Be aware that when using")
            (self.metrics,) = loop(weights_only=True, **kwargs)

    def _fail(self, message: str) -> None:
        self.parser.exit(2, f"error: {message}\n")


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hides Lightning's tips, and the warnings that a user can do nothing about."""

    def is_no_tip(record: logging.LogRecord) -> bool:
        return "Tip:" not in record.getMessage()

    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    log.addFilter(is_no_tip)
    try:
        with warnings.catch_warnings():
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        log.removeFilter(is_no_tip)
