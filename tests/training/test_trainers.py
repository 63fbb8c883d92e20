import atexit
import os
import types

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.data import DataLoader

from layerglass import read_run, watch
from layerglass.integrations import lightning as for_lightning
from layerglass.integrations import transformers as for_transformers
from layerglass.training import CheckpointListener, ProfileListener, UIListener, list_checkpoints

pytestmark = pytest.mark.slow


def test_the_hugging_face_trainer(tmp_path, caplog):
    def trainer():
        config = transformers.BertConfig(
            vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        )
        rows = [{"input_ids": [label + 1] * 5, "labels": label} for label in (0, 1) * 12]
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            logging_steps=1,
            eval_strategy="epoch",
            save_strategy="epoch",
            report_to=[],
            use_cpu=True,
            hub_token="hunter2",
        )
        callback = for_transformers.LayerglassCallback(
            listeners=[UIListener(), CheckpointListener(), ProfileListener(after=1, steps=3)]
        )
        model = transformers.BertForSequenceClassification(config)
        return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[callback])

    trainer().train()
    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    resumed.evaluate(metric_key_prefix="test")
    log = read_run(tmp_path)
    logged = [row["loss"] for row in resumed.state.log_history if "loss" in row]
    assert log.scalar("loss")[1] == pytest.approx(logged, abs=6e-5)  # transformers 4 rounds them to four places.
    assert (log.status, log.steps("eval/loss").tolist(), log.steps("test/loss").tolist()) == ("finished", [3, 6], [6])
    assert (log.lineage["resumed_from"]["step"], log.lineage["dataset"]["size"]) == (3, 24)
    assert (log.config["hub_token"], list_checkpoints(tmp_path)[-1].step) == ("***", 6)
    assert {row.module: row.calls for row in log.profile(6).modules}["classifier"] == 2
    assert "update_ratio/classifier.weight" in log.tags()
    assert ("classifier",) in {node.scope for node in log.graph().nodes}
    assert "layerglass" not in {record.name for record in caplog.records}


def test_a_ranks_share_of_the_trainers_loss_is_scaled_to_the_whole(tmp_path):
    class Halved(torch.nn.Linear):
        def forward(self, x, num_items_in_batch):
            return {"loss": 0 * super().forward(x).sum() + 3 * len(x) / num_items_in_batch}

    model, callback = Halved(1, 1), for_transformers.LayerglassCallback(tmp_path, [UIListener(graph=False)])
    arguments = types.SimpleNamespace(world_size=2, average_tokens_across_devices=True, to_dict=dict)
    event = arguments, transformers.TrainerState(), None
    callback.on_train_begin(*event, model=model, optimizer=None)
    model(torch.ones(4, 1), num_items_in_batch=8)
    callback.on_step_end(*event)
    callback.on_train_end(*event)
    assert read_run(tmp_path).scalar("loss")[1].tolist() == [3]


class Regression(lightning.LightningModule):
    def __init__(self, lr=0.05, fail_at=None):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.criterion, self.seen = torch.nn.Sequential(torch.nn.Linear(3, 1)), torch.nn.MSELoss(), []

    def training_step(self, x, index):
        if self.global_step == self.hparams.fail_at:
            raise ValueError("a bad batch")
        loss = self.criterion(self.net(x), x.sum(1, keepdim=True))
        self.seen.append(loss.item())
        return loss

    def validation_step(self, x, index):
        self.log("val_loss", self.criterion(self.net(x), x.sum(1, keepdim=True)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def fit(folder, module):
    listeners = [UIListener(), CheckpointListener(keep_best=1, metric="val_loss"), ProfileListener(after=1, steps=3)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    callbacks = [for_lightning.LayerglassCallback(folder, listeners)]
    trainer = lightning.Trainer(
        max_epochs=3, accumulate_grad_batches=2, callbacks=callbacks, default_root_dir=folder, **quiet
    )
    loader = DataLoader(torch.randn(32, 3), 8)
    trainer.fit(module, loader, loader)


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path, caplog):
    fit(tmp_path / "good", module := Regression())
    log = read_run(tmp_path / "good")
    assert log.scalar("loss")[1] == pytest.approx(torch.tensor(module.seen).view(-1, 2).mean(1).tolist())
    assert (log.status, log.config["lr"], log.steps("val_loss").tolist()) == ("finished", 0.05, [2, 4, 6])
    assert (log.lineage["loss_function"], len(log.graph().outputs)) == ("MSELoss", 1)
    assert {row.module: row.calls for row in log.profile().modules} == {"": 0, "net": 2, "net.0": 2, "criterion": 2}
    assert {log.profile().graph.nodes[at].scope for at in log.profile().graph.overlays["time"]} == {("net", "0")}
    assert "update_ratio/net.0.weight" in log.tags()
    assert "val_loss" in list_checkpoints(tmp_path / "good")[-1].metrics
    assert "layerglass" not in {record.name for record in caplog.records}
    with pytest.raises(ValueError, match="a bad batch"):
        fit(tmp_path / "bad", Regression(fail_at=3))
    assert read_run(tmp_path / "bad").status == "failed"


def test_a_loop_of_ones_own_under_accelerate(tmp_path):
    model, accelerator = torch.nn.Linear(3, 1), accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer, loader = torch.optim.Adam(model.parameters()), DataLoader(torch.randn(32, 3), 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with watch(model, optimizer, tmp_path, [UIListener(), CheckpointListener()]) as training:
        for x in training.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(x).square().mean())
                optimizer.step(), optimizer.zero_grad()
            training.step(loss)
    assert read_run(tmp_path).steps("update_ratio/weight").tolist() == [2]
    assert list_checkpoints(tmp_path)[-1].state()["optimizer"]["state"][0]["step"] == 2


QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@pytest.mark.filterwarnings("ignore")
def test_under_lightning_gradients_and_nans_are_those_of_the_same_step(tmp_path):
    class Noting(Regression):
        def on_before_optimizer_step(self, optimizer):
            norms.append(self.net[0].weight.grad.norm().item())

    norms, data = [], torch.randn(32, 3)
    data[24:] = torch.nan
    callback = for_lightning.LayerglassCallback(tmp_path, [UIListener(gradient_norms=1)])
    trainer = lightning.Trainer(max_epochs=1, callbacks=[callback], enable_checkpointing=False, **QUIET)
    trainer.fit(Noting(), DataLoader(data, 8))
    log = read_run(tmp_path)
    assert log.scalar("gradient_norm/net.0.weight")[1] == pytest.approx(norms, nan_ok=True)
    (finding,) = [found for found in log.findings() if found.kind == "nonfinite"]
    assert "the argument 'input' holds NaN" in finding.evidence
    assert safetensors.torch.load_file(finding.batch.replace("batch.", "weights."))["0.weight"].isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_lightning_goes_on_from_the_branch_of_its_own_checkpoint(tmp_path):
    def fit(name, epochs, checkpoint=None, **keeping):
        own = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)
        callback = for_lightning.LayerglassCallback(tmp_path / "run", [UIListener(), CheckpointListener(**keeping)])
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback, own], **QUIET)
        trainer.fit(module := Regression(), DataLoader(torch.randn(16, 3), 8), ckpt_path=checkpoint)
        return module.seen

    first = fit("first", 3)
    fit("second", 2, tmp_path / "first" / "epoch=0.ckpt", keep_last=1)
    assert [saved.step for saved in list_checkpoints(tmp_path / "run")] == [4, 6, 4]
    third = fit("third", 4, tmp_path / "first" / "epoch=2.ckpt", keep_last=1)
    assert [(saved.number, saved.step) for saved in list_checkpoints(tmp_path / "run")] == [(4, 4), (5, 8)]
    assert read_run(tmp_path / "run").scalar("loss")[1] == pytest.approx(first + third)


def test_the_trainer_is_told_when_it_has_resumed_an_abandoned_branch(tmp_path, caplog):
    for step, time in ((100, 1), (40, 2)):
        (state := tmp_path / f"checkpoint-{step}" / "trainer_state.json").parent.mkdir()
        state.touch()
        os.utime(state, (time, time))
    arguments = types.SimpleNamespace(output_dir=tmp_path, to_dict=dict)
    for step, is_told in ((40, False), (100, True)):
        callback, event = for_transformers.LayerglassCallback(), (arguments, transformers.TrainerState(0, step), None)
        callback.on_train_begin(*event, model=torch.nn.Linear(1, 1), optimizer=None)
        callback.on_train_end(*event)
        assert ("checkpoint-40 was saved later" in caplog.text) == is_told


def test_a_trainer_that_never_ended_has_failed_when_the_process_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(atexit, "register", (at_exit := []).append)
    callback = for_transformers.LayerglassCallback(tmp_path)
    event = types.SimpleNamespace(to_dict=dict), transformers.TrainerState(), None
    callback.on_train_begin(*event, model=torch.nn.Linear(1, 1), optimizer=None)
    at_exit[-1]()
    assert read_run(tmp_path).status == "failed"
