"""A whole run: prepare, resume, train, evaluate and export. Only rank 0 writes and prints."""

import copy
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fastdual
from crosscheck.common.layer_files import layer_notes, layers_digest
from crosscheck.common.outputs import locked_folder, write_bytes
from crosscheck.common.progress import progress
from crosscheck.common.report import plain
from crosscheck.common.terminal import OVER_THE_REALS, note, show, tell
from crosscheck.train.architectures import ARCHITECTURES, folded, own_model, with_batch_norm
from crosscheck.train.checkpoint import CHECKPOINT, Checkpoint, load_checkpoint, save_checkpoint
from crosscheck.train.curves import curves_png
from crosscheck.train.data import Splits, layout, load_splits
from crosscheck.train.distributed import World, process_group
from crosscheck.train.download import download_mnist
from crosscheck.train.evaluation import evaluate
from crosscheck.train.export import onnx_bytes
from crosscheck.train.recipe import Job
from crosscheck.train.trainer import Diverged, Trainer, ball

LOG, CURVES, MODEL = "log.jsonl", "curves.png", "model.onnx"
LOG_VERSION = RESULT_VERSION = 1
EXPORT_EXAMPLES = 3


def run_train(job: Job, as_json: bool) -> None:
    """Run the job, or the rest of it."""
    with process_group(job.device) as world, ExitStack() as stack:
        if job.mirror is not None:
            world.on_main(partial(download_mnist, job.data, job.mirror))
        run = _Run(job, world, *_prepare(job))
        world.on_main(lambda: stack.enter_context(locked_folder(job.out)))
        run.resume()
        run.train()
        result = run.finish()
    if world.is_main:
        show(json.dumps(result) if as_json else _summary(result))
        note(OVER_THE_REALS)


def _prepare(job: Job) -> tuple[nn.Module, Splits]:
    recipe = job.recipe
    torch.manual_seed(recipe.seed % 2**63)
    model = None if recipe.architecture in ARCHITECTURES else own_model(recipe.architecture)
    shape, classes = layout(job)
    if model is None:
        shape = (1, *shape) if len(shape) == 2 else shape
        model = ARCHITECTURES[recipe.architecture](shape, classes)
    if recipe.batch_norm:
        model = with_batch_norm(model)
    model = model.to("cpu", torch.float32).eval()
    if recipe.init == "bounds":
        fastdual.init_for_bounds(model)
    graph = fastdual.trace(model, torch.zeros(1, *shape))
    splits = load_splits(job, shape, graph.output_size)
    splits = replace(splits, notes=(*splits.notes, *layer_notes(graph)))
    # Bad data or a model that cannot be exported must fail now, and not after hours.
    for examples in (splits.training, splits.evaluation):
        ball(recipe, examples.x, 0.0)
    onnx_bytes(model, splits.evaluation.x[:EXPORT_EXAMPLES])
    return model, splits


class _Run:
    def __init__(self, job: Job, world: World, model: nn.Module, splits: Splits) -> None:
        self.job, self.world, self.splits = job, world, splits
        # Evaluation is on the CPU, as in `certify`, whatever the device of training.
        self.evaluated = copy.deepcopy(model)
        self.trainer = Trainer(model.to(world.device), job.recipe, splits.training, world)
        self.settings = asdict(job.recipe) | {"data": splits.training.digest()}
        self.settings["layers"] = layers_digest()
        self.log: list[dict[str, Any]] = []
        self.notes = list(splits.notes)

    def resume(self) -> None:
        path = self.job.out / CHECKPOINT
        checkpoint = self.world.on_main(partial(load_checkpoint, path, self.settings))
        if checkpoint is None:
            if self.job.recipe.start_from is not None:
                self._start_from(Path(self.job.recipe.start_from) / CHECKPOINT)
            return
        self._restore(path, checkpoint.tensors, "undo the change to it, or give another --out")
        self.log = checkpoint.log
        self.notes.append(f"resuming after epoch {len(self.log)}, from {path}")

    def _start_from(self, path: Path) -> None:
        """Take an earlier run's weights and, on the same data, the difficulty of each example."""
        earlier = self.world.on_main(partial(load_checkpoint, path, {}))
        if earlier is None:
            raise ValueError(f"{path} does not exist; give --start-from an earlier run's --out")
        kept = {name: t for name, t in earlier.tensors.items() if not name.startswith("optimizer.")}
        if earlier.settings["data"] != self.settings["data"]:
            kept["difficulty"] = self.trainer.difficulty
        self._restore(path, kept, "give that run's own, and --batch-norm if it had that")

    def _restore(self, path: Path, tensors: dict[str, torch.Tensor], remedy: str) -> None:
        try:
            self.trainer.restore(tensors)
        except RuntimeError:
            raise ValueError(
                f"the weights in {path} do not fit the architecture; {remedy}"
            ) from None

    def train(self) -> None:
        epochs, steps = self.job.recipe.epochs, self.trainer.steps
        with self._progress("Training", epochs * steps, self.notes) as advance:
            advance(len(self.log) * steps)
            for epoch in range(len(self.log) + 1, epochs + 1):
                self.log.append(self._run_epoch(epoch, advance))
                self.world.on_main(self._save)
                if self.world.is_main:
                    tell(_epoch_line(self.log[-1], epochs))

    def finish(self) -> dict[str, Any]:
        """The result is what --json prints."""
        self.world.on_main(self._export)
        count = len(self.splits.evaluation[: self.job.evaluate_last])
        with self._progress("Evaluating", count, []) as advance:
            scores = self._scores(count, advance)
        return {
            "format": "dualcheck-train",
            "version": RESULT_VERSION,
            "model": str(self.job.out / MODEL),
            "eps": self.job.recipe.eps,
            "certified_by": self.job.certify_by,
            "split": self.splits.evaluated,
            **scores,
            **{key: sum(entry[key] for entry in self.log) for key in ("seconds", "cpu_seconds")},
            "log": self.log,
        }

    def _run_epoch(self, epoch: int, advance: Callable[[int], None]) -> dict[str, Any]:
        start, cpu_start = time.perf_counter(), time.process_time()
        try:
            loss = self.trainer.run_epoch(epoch, advance)
        except Diverged as error:
            kept = f"{self.job.out / CHECKPOINT} still holds epoch {epoch - 1}"
            raise Diverged(
                f"{error}; {kept if self.log else 'no epoch had finished'}. Try a lower --rate, "
                "a longer --ramp or a smaller --train-eps, with another --out"
            ) from None
        cpu_seconds = self.world.all_reduce(torch.tensor(time.process_time() - cpu_start)).item()
        entry = {
            "version": LOG_VERSION,
            "epoch": epoch,
            "method": self.job.recipe.method_in(epoch),
            "train_eps": self.trainer.eps_at(epoch),
            "train_loss": loss,
            "seconds": time.perf_counter() - start,
            "cpu_seconds": cpu_seconds,
        }
        return entry | self._scores(self.job.evaluate, lambda _: None)

    def _exported_model(self) -> nn.Module:
        self.evaluated.load_state_dict(self.trainer.model.state_dict())
        return folded(self.evaluated) if self.job.recipe.batch_norm else self.evaluated

    def _scores(self, count: int, advance: Callable[[int], None]) -> dict[str, Any]:
        examples = self.splits.evaluation[:count]
        graph = fastdual.trace(self._exported_model(), examples.x)
        return plain(evaluate(graph, examples, self.job, self.world, advance))

    def _save(self) -> None:
        checkpoint = Checkpoint(self.settings, self.log, self.trainer.state())
        save_checkpoint(self.job.out / CHECKPOINT, checkpoint)
        self._write_log()

    def _write_log(self) -> None:
        lines = "".join(f"{json.dumps(entry)}\n" for entry in self.log)
        write_bytes(self.job.out / LOG, lines.encode())

    def _export(self) -> None:
        recipe, out = self.job.recipe, self.job.out
        self._write_log()  # a kill may have come between the last checkpoint and its log
        x = self.splits.evaluation.x[:EXPORT_EXAMPLES]
        write_bytes(out / MODEL, onnx_bytes(self._exported_model(), x))
        title = f"{recipe.method}, ε {recipe.eps:g}, {self.splits.evaluated} examples"
        write_bytes(out / CURVES, curves_png({title: self.log}))

    def _progress(
        self, verb: str, total: int, notes: list[str]
    ) -> AbstractContextManager[Callable[[int], None]]:
        return progress(verb, total, notes) if self.world.is_main else nullcontext(lambda _: None)


def _errors(scores: dict[str, Any]) -> str:
    kinds = ("clean", "attacked", "certified")
    return ", ".join(f"{kind} {scores[f'{kind}_error']:.2%}" for kind in kinds)


def _epoch_line(entry: dict[str, Any], epochs: int) -> str:
    return (
        f"epoch {entry['epoch']}/{epochs}: loss {entry['train_loss']:.4f}; "
        f"error {_errors(entry)}; {entry['seconds']:.0f} s"
    )


def _summary(result: dict[str, Any]) -> str:
    return (
        f"{result['model']}: trained for {len(result['log'])} epoch(s) in "
        f"{result['seconds']:.0f} s ({result['cpu_seconds']:.0f} s of CPU time)\n"
        f"error on {result['examples']} {result['split']} example(s) at eps {result['eps']:g}: "
        f"{_errors(result)} (by {result['certified_by']})"
    )
