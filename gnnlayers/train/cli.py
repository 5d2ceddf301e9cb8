"""`gnnlayers fit|validate|test --config FILE_OR_NAME`, and the way to `gnnlayers predict`."""

import json
import os
import pkgutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.plugins.io import TorchCheckpointIO

from gnnlayers.train._assembly import (
    FILLED,
    make_data,
    make_task,
    sized_network,
    weights_argument,
    without_weights,
)
from gnnlayers.train._checkpoints import KEY, LAST, AtomicCheckpointIO, SaveLast, read_checkpoint
from gnnlayers.train._configs import config_names, resolve_configs
from gnnlayers.train._messages import (
    TerseParser,
    as_short_errors,
    fail,
    own_errors_short,
    quiet_lightning,
)
from gnnlayers.train._predict import predict
from gnnlayers.train._report import warn
from gnnlayers.train.data._base import GraphData
from gnnlayers.train.tasks._base import Task, best_mode

__all__ = ["main", "run"]

_RUNS = "runs"
_NETWORK = "model.init_args.network.init_args"


def main(args: list[str]) -> None:
    """Runs the command line `args`, given without the program's name."""
    run(args)


def run(args: list[str]) -> dict[str, float]:
    """Runs the command line `args` and returns the metrics that it ends by printing."""
    with as_short_errors(), quiet_lightning():
        if args[:1] == ["predict"]:
            predict(args[1:])
            return {}
        args, files = resolve_configs(args)
        if not files and "--ckpt_path" in args[:-1]:
            path = args[args.index("--ckpt_path") + 1]
            config = read_checkpoint(path)[KEY].get("config", {})
            args = [args[0], "--config", json.dumps(config), *args[1:]]
    logger = {
        "class_path": "lightning.pytorch.loggers.CSVLogger",
        "init_args": {"save_dir": _RUNS, "name": files[0].stem if files else "unnamed"},
    }
    with quiet_lightning(), own_errors_short():
        cli = _CommandLine(
            Task,
            GraphData,
            save_config_callback=_SaveConfig,
            save_config_kwargs={"save_to_log_dir": False},
            args=args,
            subclass_mode_model=True,
            subclass_mode_data=True,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            trainer_defaults={
                "devices": 1,
                "default_root_dir": _RUNS,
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


def _is_one_device(devices: list[int] | str | int, accelerator: Any) -> bool:
    """Lightning takes a number of devices, their indices, as in [1] and "1,", or all of them."""
    if devices in ("auto", -1, "-1"):
        return accelerator == "cpu" or torch.accelerator.device_count() <= 1
    if isinstance(devices, str) and "," in devices:
        return len(devices.replace(",", " ").split()) == 1
    return len(devices) == 1 if isinstance(devices, list) else devices in (1, "1")


class _SaveConfig(SaveConfigCallback):
    """Lightning's leaves out a size that the config gave, if the data could have given it."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder = trainer.log_dir or "."  # which all ranks have to ask for
        super().setup(trainer, pl_module, stage)

    def save_config(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        files = get_filesystem(self._folder)
        files.makedirs(self._folder, exist_ok=True)
        text = yaml.safe_dump(pl_module._recipe["config"], allow_unicode=True, sort_keys=False)
        files.write_text(os.path.join(self._folder, self.config_filename), text, encoding="utf-8")


class _CommandLine(LightningCLI):
    metrics: dict[str, float]

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = super().init_parser(**kwargs)
        parser.__class__ = TerseParser
        return parser

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        inherited = LightningCLI.subcommands()
        return {name: inherited[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # The links excuse a config from these arguments, which `sized_network` fills.
        for argument, attribute in FILLED.items():
            target = f"{_NETWORK}.{argument}"
            parser.link_arguments(f"data.{attribute}", target, apply_on="instantiate")

        parser.add_lightning_class_args(ModelCheckpoint, "checkpoint")
        parser.set_defaults({"checkpoint.mode": "auto", "checkpoint.enable_version_counter": False})
        parser.add_argument(
            "--early_stopping.patience",
            type=int | None,
            help="Stops after so many validations without a better checkpoint.",
        )
        parser.add_argument(
            "--early_stopping.min_delta",
            type=float,
            default=0.0,
            help="The least gain that counts.",
        )

    def _parse_ckpt_path(self) -> None:
        """Lightning's looks for hyperparameters, which ours do not hold, and fails on damage."""

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        # Kept before what follows is settled, which another run then settles for itself.
        self._settings = self._plain(config)
        network = self._settings["model"]["init_args"]["network"]
        pretrained = network.get("init_args", {}).get(weights_argument(network))
        if config.ckpt_path is None and self.subcommand != "fit" and not pretrained:
            fail(
                f"{self.subcommand} needs trained weights: run `gnnlayers fit`, then pass the "
                "checkpoint that it names as --ckpt_path"
            )
        with as_short_errors():
            self._loaded = None if config.ckpt_path is None else read_checkpoint(config.ckpt_path)
        # A heterogeneous network's last layer has parameters that no loss reaches.
        trainer = config.trainer
        several = not _is_one_device(trainer.devices, trainer.accelerator) or trainer.num_nodes > 1
        if trainer.strategy == "ddp" or (trainer.strategy == "auto" and several):
            trainer.strategy = "ddp_find_unused_parameters_true"
        if config.get("trainer.logger.init_args.save_dir") == _RUNS:
            trainer.logger.init_args.save_dir = str(trainer.default_root_dir or _RUNS)
        self._settle_mode(config)

    def _plain(self, config: Any) -> dict[str, Any]:
        settings = yaml.safe_load(self._parser(self.subcommand).dump(config, skip_none=False))
        settings.pop("ckpt_path", None)
        # A dump leaves out what is linked, even where the config gives it.
        for argument in FILLED:
            if (given := config.get(f"{_NETWORK}.{argument}")) is not None:
                settings["model"]["init_args"]["network"].setdefault("init_args", {})[argument] = (
                    given
                )
        return settings

    def _settle_mode(self, config: Any) -> None:
        task = pkgutil.resolve_name(config.model.class_path)
        metric = config.checkpoint.monitor or getattr(task, "monitor", "")
        given, best = config.checkpoint.mode, best_mode(metric)
        if given == "auto":
            config.checkpoint.mode = best
        elif self.subcommand == "fit" and (given, best) == ("max", "min"):
            fail(f"checkpoint.mode max would keep the worst {metric}: set it to min or auto")

    def instantiate_classes(self) -> None:
        settings, rest = self._settings, self.config.clone()
        rest[self.subcommand].data = rest[self.subcommand].model = None
        with as_short_errors():
            self.datamodule = make_data(settings, self._loaded and self._loaded[KEY])
            network = sized_network(settings["model"]["init_args"]["network"], self.datamodule)
            bare = without_weights(network)
            self.model = make_task(settings["model"], network if self._loaded is None else bare)
            self.model._recipe = {"config": settings, "network": bare}
            self.model._meet(self.datamodule)
            if self._loaded is not None:
                self._check_fits(self._loaded)
            self.config_init = self.parser.instantiate_classes(rest)
            self.trainer = self._make_trainer(self.config_init[self.subcommand])

    def _make_trainer(self, config: Any) -> Trainer:
        checkpoint = self._checkpoint = config.checkpoint
        if self.datamodule.has_validation:
            checkpoint.monitor = checkpoint.monitor or self.model.monitor
        if checkpoint.monitor is None and checkpoint.filename is None:
            checkpoint.save_top_k = 0
        checkpoint.filename = checkpoint.filename or "best"
        callbacks = [] if config.trainer.enable_checkpointing is False else [checkpoint, SaveLast()]

        if (patience := config.early_stopping.patience) is not None:
            if patience < 1:
                fail(f"early_stopping.patience must be at least 1, got {patience}")
            if checkpoint.monitor is None:
                fail("early_stopping needs a validation split, or a checkpoint.monitor")
            gain, mode = config.early_stopping.min_delta, checkpoint.mode
            callbacks.append(EarlyStopping(checkpoint.monitor, gain, patience, mode=mode))
        trainer = self._instantiate_trainer({**config.trainer}, callbacks)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        return trainer

    def _check_fits(self, loaded: dict[str, Any]) -> None:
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
        checkpoint = self._checkpoint
        if ckpt_path is not None and checkpoint.dirpath is None and Path(ckpt_path).name == LAST:
            checkpoint.dirpath = self._resumed_folder(os.path.dirname(ckpt_path) or ".")
        self._loaded = None
        self._say(datamodule.describe())
        self.trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)

        chosen = None
        if self.trainer.checkpoint_callback is not None:
            chosen = SaveLast.save(self.trainer)
        if checkpoint.best_model_score is not None:
            if get_filesystem(best := checkpoint.best_model_path).exists(best):
                chosen = best
            else:
                warn(f"no epoch has beaten {best}, which is not here")
        self._say(f"Testing {chosen or 'the last weights'}")
        self.test(model=model, datamodule=datamodule, ckpt_path=chosen)

    def _say(self, text: str) -> None:
        if self.trainer.is_global_zero:
            print(text, flush=True)

    def _resumed_folder(self, folder: str) -> str | None:
        """The run's own, as it spelled it: only there does Lightning remember the best so far."""
        for state in (self._loaded or {}).get("callbacks", {}).values():
            saved = state.get("dirpath")
            if saved and os.path.isdir(saved) and os.path.samefile(saved, folder):
                return saved
        return None

    def validate(self, **kwargs: Any) -> None:
        if not self.datamodule.has_validation:
            fail("this data set has no validation split: use `gnnlayers test`")
        self._evaluate(self.trainer.validate, **kwargs)

    def test(self, **kwargs: Any) -> None:
        self._evaluate(self.trainer.test, **kwargs)

    def _evaluate(self, loop: Callable[..., Any], **kwargs: Any) -> None:
        with warnings.catch_warnings():
            # Scoring saves no checkpoints, so it needs none of the saving callback's state.
            warnings.filterwarnings("ignore", "The dirpath has changed|Be aware that when using")
            (self.metrics,) = loop(weights_only=True, **kwargs)
