"""`gnnlayers fit|validate|test --config FILE_OR_NAME`, and the way to `gnnlayers predict`."""

import inspect
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.io import TorchCheckpointIO

from gnnlayers.train._base import GraphData, Task
from gnnlayers.train._checkpoints import KEY, LAST, AtomicCheckpointIO, SaveLast, read_checkpoint
from gnnlayers.train._configs import config_names, resolve_configs
from gnnlayers.train._extra import CURE
from gnnlayers.train._predict import predict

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

# The lines that jsonargparse puts around a cause.
_WRAPPING = re.compile(
    r"[ -]*(Does not validate|Problem with given class|Subtypes:|Errors:|Given value|.*NoneType)"
)

_NOISE = (
    r"LightningCLI's args parameter",  # We pass the command line on, with names resolved.
    r".* does not have many workers",  # Batches are made on the device, where workers cannot help.
    r"Checkpoint directory .* exists and is not empty",  # A resumed run carries on in it.
    r"Total length of `list` across ranks is zero",  # No validation split.
    r"(?s).*(JsonargparseDeprecationWarning|deprecated in v4|From v5\.0\.0)",  # Lightning's calls.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Between Lightning and torch.
)


def main(args: list[str]) -> None:
    """Runs the command line `args`, given without the program's name."""
    run(args)


def run(args: list[str]) -> dict[str, float]:
    """Runs the command line `args` and returns the metrics that it ends by printing."""
    with _as_short_errors():
        if args[:1] == ["predict"]:
            predict(args[1:])
            return {}
        args, files = resolve_configs(args)
        if not files and (path := _given_checkpoint(args)):
            config = read_checkpoint(path)[KEY].get("config", {})
            args = [args[0], "--config", json.dumps(config), *args[1:]]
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


def _fail(message: object) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


@contextmanager
def _as_short_errors() -> Iterator[None]:
    """For the steps before training, whose errors are about what the user gave."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError) as error:
        # The parser buries a constructor's complaint in a dump of the whole config.
        cause: BaseException = error
        while _WRAPPING.match(str(cause)) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name in ("pandas", "rdflib", "scipy"):
            _fail(f"this data set needs {cause.name}: {CURE}")
        _fail(cause)


def _given_checkpoint(args: list[str]) -> str | None:
    words = [
        word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])
    ]
    return words[words.index("--ckpt_path") + 1] if "--ckpt_path" in words[:-1] else None


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        # Its usage would fill the screen above the one line that matters.
        lines = [line.strip(" -") for line in message.splitlines() if not _WRAPPING.match(line)]
        _fail(f"{' '.join(lines)}\n`gnnlayers fit --config NAME --print_config` shows every key")


class _CommandLine(LightningCLI):
    metrics: dict[str, float]

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = super().init_parser(**kwargs)
        parser.__class__ = _Parser
        return parser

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
        config = self.config[self.subcommand]
        if config.ckpt_path is None and self.subcommand != "fit":
            _fail(
                f"{self.subcommand} needs trained weights: run `gnnlayers fit`, then pass the "
                "checkpoint that it names as --ckpt_path"
            )
        with _as_short_errors():
            self._loaded = None if config.ckpt_path is None else read_checkpoint(config.ckpt_path)
        # A heterogeneous network's last layer has parameters that no loss reaches.
        trainer = config.trainer
        several = trainer.devices not in (1, "1") or trainer.num_nodes > 1
        if trainer.strategy == "ddp" or (trainer.strategy == "auto" and several):
            trainer.strategy = "ddp_find_unused_parameters_true"

    def instantiate_classes(self) -> None:
        with _as_short_errors():
            super().instantiate_classes()

    def after_instantiate_classes(self) -> None:
        checkpoint, strategy = self.config_init[self.subcommand].checkpoint, self.trainer.strategy
        if self.datamodule.has_validation:
            checkpoint.monitor = checkpoint.monitor or self.model.monitor
        if checkpoint.monitor is None and checkpoint.filename is None:
            checkpoint.save_top_k = 0
        checkpoint.filename = checkpoint.filename or "best"
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = AtomicCheckpointIO()
        self.trainer.callbacks.append(SaveLast())  # type: ignore[attr-defined]
        self.model._recipe = self._recipe()
        if self._loaded is not None:
            with _as_short_errors():
                self._check_fits(self._loaded)

    def _recipe(self) -> dict[str, Any]:
        """The config, and its network with the sizes that the data gave it."""
        text = self._parser(self.subcommand).dump(self.config[self.subcommand], skip_none=False)
        config, network = (
            yaml.safe_load(text),
            yaml.safe_load(text)["model"]["init_args"]["network"],
        )
        config.pop("ckpt_path", None)
        accepted = inspect.signature(type(self.model.network)).parameters
        sizes = {key: getattr(self.datamodule, _SIZES[key]) for key in _SIZES if key in accepted}
        network["init_args"] = network.get("init_args", {}) | sizes
        return {"config": config, "network": network}

    def _check_fits(self, loaded: dict[str, Any]) -> None:
        self.datamodule._check_names(loaded[KEY])
        if state := loaded.get(type(self.datamodule).__qualname__):
            self.datamodule.load_state_dict(state)
        try:
            self.model.load_state_dict(loaded["state_dict"])
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise ValueError(
                f"ckpt_path is of another network; leave out --config. {cause}"
            ) from None

    def fit(self, model: Task, datamodule: GraphData, ckpt_path: str | None) -> None:
        checkpoint = self.config_init.fit.checkpoint
        if ckpt_path is not None and checkpoint.dirpath is None and Path(ckpt_path).name == LAST:
            checkpoint.dirpath = self._resumed_folder(os.path.dirname(ckpt_path) or ".")
        self._loaded = None
        self.trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)

        last = SaveLast.save(self.trainer)
        chosen = checkpoint.best_model_path if checkpoint.best_model_score is not None else last
        if self.trainer.is_global_zero:
            print(f"Testing {chosen}")
        self.test(model=model, datamodule=datamodule, ckpt_path=chosen)

    def _resumed_folder(self, folder: str) -> str | None:
        """The run's own, as it spelled it: only there does Lightning remember the best so far."""
        for state in (self._loaded or {}).get("callbacks", {}).values():
            saved = state.get("dirpath")
            if saved and os.path.isdir(saved) and os.path.samefile(saved, folder):
                return saved
        return None

    def validate(self, **kwargs: Any) -> None:
        if not self.datamodule.has_validation:
            _fail("this data set has no validation split: use `gnnlayers test`")
        self._evaluate(self.trainer.validate, **kwargs)

    def test(self, **kwargs: Any) -> None:
        self._evaluate(self.trainer.test, **kwargs)

    def _evaluate(self, loop: Callable[..., Any], **kwargs: Any) -> None:
        with warnings.catch_warnings():
            # Scoring saves no checkpoints, so it needs none of the saving callback's state.
            warnings.filterwarnings("ignore", "The dirpath has changed|Be aware that when using")
            (self.metrics,) = loop(weights_only=True, **kwargs)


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
