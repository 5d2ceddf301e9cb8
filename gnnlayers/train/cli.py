"""`gnnlayers fit|validate|test --config FILE_OR_NAME`, and the way to `gnnlayers predict`."""

import inspect
import json
import os
import pkgutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.io import TorchCheckpointIO

from gnnlayers.train._checkpoints import KEY, LAST, AtomicCheckpointIO, SaveLast, read_checkpoint
from gnnlayers.train._configs import config_names, resolve_configs
from gnnlayers.train._messages import TerseParser, as_short_errors, fail, quiet_lightning
from gnnlayers.train._predict import predict
from gnnlayers.train.data._base import GraphData
from gnnlayers.train.tasks._base import Task, best_mode

__all__ = ["main", "run"]

# A network's argument, where it has one of this name, and the data's attribute that fills it.
_SIZES = {
    "in_channels": "num_features",
    "edge_channels": "num_edge_features",
    "out_channels": "num_classes",
    "mean_log_degree": "mean_log_degree",
    "num_entities": "num_entities",
    "num_relations": "num_relations",
    "edge_types": "edge_types",
    "target_type": "target_type",
}


def main(args: list[str]) -> None:
    """Runs the command line `args`, given without the program's name."""
    run(args)


def run(args: list[str]) -> dict[str, float]:
    """Runs the command line `args` and returns the metrics that it ends by printing."""
    with as_short_errors():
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
        "init_args": {"save_dir": "runs", "name": files[0].stem if files else "unnamed"},
    }
    with quiet_lightning():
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

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = super().init_parser(**kwargs)
        parser.__class__ = TerseParser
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
        parser.set_defaults({"checkpoint.mode": "auto", "checkpoint.enable_version_counter": False})

    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        if config.ckpt_path is None and self.subcommand != "fit":
            fail(
                f"{self.subcommand} needs trained weights: run `gnnlayers fit`, then pass the "
                "checkpoint that it names as --ckpt_path"
            )
        with as_short_errors():
            self._loaded = None if config.ckpt_path is None else read_checkpoint(config.ckpt_path)
        if config.checkpoint.mode == "auto":
            task = pkgutil.resolve_name(config.model.class_path)
            metric = config.checkpoint.monitor or getattr(task, "monitor", "")
            config.checkpoint.mode = best_mode(metric)
        # A heterogeneous network's last layer has parameters that no loss reaches.
        trainer = config.trainer
        several = trainer.devices not in (1, "1") or trainer.num_nodes > 1
        if trainer.strategy == "ddp" or (trainer.strategy == "auto" and several):
            trainer.strategy = "ddp_find_unused_parameters_true"

    def instantiate_classes(self) -> None:
        with as_short_errors():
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
        with as_short_errors():
            self.model._check_data(self.datamodule)
            if self._loaded is not None:
                self._check_fits(self._loaded)

    def _recipe(self) -> dict[str, Any]:
        """The config, and its network with the sizes that the data gave it."""
        text = self._parser(self.subcommand).dump(self.config[self.subcommand], skip_none=False)
        config = yaml.safe_load(text)
        config.pop("ckpt_path", None)
        network = config["model"]["init_args"]["network"]
        arguments = dict(network.get("init_args", {}))
        for key in inspect.signature(type(self.model.network)).parameters.keys() & _SIZES.keys():
            if hasattr(self.datamodule, _SIZES[key]):
                arguments[key] = getattr(self.datamodule, _SIZES[key])
        return {"config": config, "network": network | {"init_args": arguments}}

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
            fail("this data set has no validation split: use `gnnlayers test`")
        self._evaluate(self.trainer.validate, **kwargs)

    def test(self, **kwargs: Any) -> None:
        self._evaluate(self.trainer.test, **kwargs)

    def _evaluate(self, loop: Callable[..., Any], **kwargs: Any) -> None:
        with warnings.catch_warnings():
            # Scoring saves no checkpoints, so it needs none of the saving callback's state.
            warnings.filterwarnings("ignore", "The dirpath has changed|Be aware that when using")
            (self.metrics,) = loop(weights_only=True, **kwargs)
