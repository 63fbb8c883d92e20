import pytest
from verdicts import all_names, assert_named, compared

SCRIPT = "train_images.py"
HEALTHY = [
    ("", "split=3+13", "match"),
    ("", "validates-with-grad", "match"),
    ("", "average", "match"),
    ("optimizer=lars", "autocast", "noise"),
    ("optimizer=AdamW,statistics", "autocast", "noise"),
    ("batch-norm", "checkpoint", "match"),
]
MISTAKES = [
    ("", "same-epoch", "data", "data_order", "step 0"),
    ("loss=binary", "label-shift=1", "data", "labels", "labels differ"),
    ("batch-norm", "split=8+8", "forward", "batch_statistics", "by itself"),
    ("batch-norm", "stays-in-eval", "forward", "training_mode", "by its running statistics"),
    ("batch-norm", "bn=0.01", "forward", "running_statistics", "differ in evaluation"),
    ("loss=binary", "smoothing=0.12", "loss", "label_smoothing", "0.02 and 0.9"),
    ("", "frozen=stages.1.norm", "backward", "frozen", "stages.1.norm.weight"),
    ("", "stale", "gradients", "not_cleared", "previous step"),
    ("", "scaler=1024,never-unscales", "gradients", "gradient_factor", "loss scale which is not undone"),
    ("", "nesterov", "optimizer", "momentum", "Nesterov"),
    ("", "norm-decay=0.0005", "optimizer", "weight_decay", "For stages."),
    ("", "schedule-first", "optimizer", "learning_rate", "one step ahead"),
    ("", "optimizer=caffe", "optimizer", "momentum", "inside the momentum"),
    ("optimizer=caffe", "hidden-momentum=0.8,autocast", "optimizer", "momentum", "momentum 0.8, where"),
    ("optimizer=lars,statistics", "hidden-momentum=0.8", "optimizer", "momentum", "times the previous update"),
    ("optimizer=rmsprop", "alpha=0.99", "optimizer", "betas", "alpha 0.99"),
    ("optimizer=NAdam", "beta2=0.99", "optimizer", "betas", "beta2 0.99"),
]
RUNS = all_names(HEALTHY, MISTAKES)


@pytest.mark.parametrize(("golden", "change", "verdict"), HEALTHY)
def test_another_way_to_the_same_update_is_no_fault(runs, golden, change, verdict):
    assert compared(runs, golden, change).verdict == verdict


@pytest.mark.parametrize(("golden", "change", "stage", "kind", "words"), MISTAKES)
def test_one_mistake_is_one_culprit_with_its_cause(runs, golden, change, stage, kind, words):
    assert_named(compared(runs, golden, change), stage, kind, words)


def test_what_a_pass_leaves_open_is_noted(runs):
    assert "may not show" in " ".join(compared(runs, "optimizer=lars", "autocast").notes)
    assert "running statistics differ" in " ".join(compared(runs, "batch-norm", "checkpoint").notes)
